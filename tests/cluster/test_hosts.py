"""One command on each host, in three network namespaces."""

import json
import re
import signal
import textwrap
import time

import pytest

from each_host import ENDPOINT, FAULTS, STEPPER, Hosts
from harness import AS_TYPED, ROOT, until
from lab import SCRIPT

NUMBERED = "--nnodes 3 --node-rank {number}"
SUM = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(dist.get_rank()))
    os.write(1, f"{total} {os.environ['MASTER_PORT']} {'RANKGUARD_KEY' in os.environ}\\n".encode())
    dist.destroy_process_group()
    """


def start_proxy(box, lab):
    """On node3, for node1. It drops data while there is `mute`, and hangs up at `close`."""
    source = """
        import socket, threading
        def pipe(a, b):
            while data := a.recv(65536): os.path.exists("mute") or b.sendall(data)
            b.shutdown(socket.SHUT_WR)
        def hang_up():
            await_file("close")
            for sock in sockets: sock.shutdown(socket.SHUT_RD)
            os.path.exists("mute") and os.unlink("mute"), open("closed", "w")
        listener, sockets = socket.create_server(("", 29400)), []
        threading.Thread(target=hang_up).start(), open("proxy", "w")
        while True:
            near, (caller, _) = listener.accept()
            try: far = socket.create_connection(("node1", 29400))
            except OSError: near.close(); continue
            if caller == socket.gethostbyname("node2"): sockets[:] = near, far
            for ends in (near, far), (far, near): threading.Thread(target=pipe, args=ends).start()
        """
    relay = box.spawn([SCRIPT, "on", lab.dir, "node3", "python", box.write(source, "proxy.py")])
    until(lambda: box.has("proxy"))
    return relay


def sizes(box):
    return [len(attempt["hosts"]) for attempt in box.records()[-1]["attempts"]]


@pytest.mark.parametrize("fault", FAULTS)
def test_every_host_exits_with_a_faults_code_and_tells_its_cause(box, lab, fault):
    hosts = Hosts(box, lab, NUMBERED)
    assert hosts.suffer(fault) == [FAULTS[fault][0]] * 3
    assert hosts.jobs[2].said[:2] == hosts.jobs[1].said[:2]


def test_hosts_with_no_numbers_find_a_name_that_resolves_late_and_train(box, lab):
    hosts = Hosts(box, lab, "--nnodes 2 --nproc-per-node 1 --rdzv-endpoint late:29400", SUM)
    hosts.start(1, 2)
    until(lambda: len(hosts.jobs[2].survivors()) > 2, "it to call")
    with open(lab.dir / "hosts", "a") as names:
        names.write("10.77.0.1 late\n")
    assert hosts.codes() == [0, 0]
    assert [job.out.split()[::2] for job in hosts.jobs.values()] == [["1", "False"]] * 2


def test_in_torchruns_place_the_hosts_meet_at_the_port_that_the_store_then_has(box, lab):
    line = "rankguard-torchrun --nnodes=2 --master_addr node1 --max-restarts 1 --node_rank"
    script = box.write(SUM + "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')")
    jobs = [
        box.spawn(
            [SCRIPT, "on", lab.dir, f"node{n + 1}", *line.split(), n, script],
            {"RANKGUARD_KEY": "k"},
        )
        for n in (1, 0)
    ]
    for job in jobs:
        assert job.finish().expect(0).out.endswith("1 29500 False\n")


def test_host_0_listens_though_the_endpoint_is_a_proxy(box, lab):
    relay = start_proxy(box, lab)
    hosts = Hosts(box, lab, "--nnodes 2 --node-rank {number} --rdzv-endpoint node3:29400", "")
    assert hosts.start(2, 1).codes() == [0, 0] and relay.process.poll() is None


@pytest.mark.parametrize("warm", ["", "--warm"])
def test_restarts_and_logs(box, lab, warm):
    hosts = Hosts(box, lab, f"{NUMBERED} --max-restarts 1 --label --log-dir logs {warm}")
    box.write("print('hello', flush=True)\n" + textwrap.dedent(STEPPER))
    hosts.start(1, 2, 3).await_attempt(1, 1, 2, 3).touch("crash.1.3")
    hosts.await_attempt(2, 1, 2, 3).touch("crash.2.4")
    assert hosts.codes() == [7] * 3 and sizes(box) == [3, 3]
    assert len(list(box.dir.glob("logs/*/attempt-[12]/rank-*.err"))) == 12
    assert hosts.jobs[3].out.count("[5] hello\n") == 2


def test_a_notice_to_any_host_stops_all(box, lab):
    hosts = Hosts(box, lab, f"{NUMBERED} --early-exit-code 9").start(1, 2, 3)
    hosts.await_attempt(1, 1, 2, 3).signal(3, signal.SIGUSR1)
    assert hosts.codes() == [9] * 3


def test_a_replacement_takes_the_number_of_a_host_that_died_in_silence(box, lab):
    hosts = Hosts(box, lab, "--nnodes 2 --max-restarts 1 --peer-timeout 4")
    hosts.start(1, 2, flags="--node-rank {number}").await_attempt(1, 1, 2)
    lab.do("partition", "node2"), lab.do("crash", "node2")
    hosts.start(3, flags="--node-rank 1").await_attempt(2, 1, 3).touch("done")
    assert hosts.codes(1, 3) == [0, 0]
    assert hosts.jobs[1].record["attempts"][1]["hosts"] == ["node1", "node3"]


def test_a_host_that_does_not_return_is_waited_for_until_the_startup_timeout(box, lab):
    hosts = Hosts(box, lab, "--nnodes 2 --max-restarts 1").start(2)
    until(lambda: len(hosts.jobs[2].survivors()) > 2, "it to call")
    hosts.start(1, flags="--startup-timeout 8").await_attempt(1, 1, 2)
    lab.do("crash", "node2")
    assert "only 1 of 2 hosts" in hosts.jobs[1].finish().expect(122, "node-lost").err


def test_an_elastic_job_grows_after_a_save_shrinks_and_takes_back_a_host_that_returns(box, lab):
    hosts = Hosts(box, lab, "--nnodes 1:3 --last-call 0.5 --peer-timeout 4").start(1)
    hosts.await_attempt(1, 1).start(2).await_attempt(2, 1, 2)
    assert (box.dir / "log0").read_text().split("\n")[:2] == ["attempt 1 of 2", "saved"]
    lab.do("partition", "node2")
    hosts.await_attempt(3, 1)
    lab.do("heal", "node2")
    hosts.await_attempt(4, 1, 2).touch("done")
    assert hosts.codes() == [0, 0] and sizes(box) == [1, 2, 1, 2]
    assert [one["excluded"] for one in hosts.jobs[1].record["attempts"]] == [[], [], ["node2"], []]


@pytest.mark.parametrize("victim", [1, 2])
def test_a_killed_rankguard_ends_the_job_and_leaves_nothing(box, lab, victim):
    hosts = Hosts(box, lab, NUMBERED).start(1, 2, 3).await_attempt(1, 1, 2, 3)
    hosts.signal(victim, signal.SIGKILL)
    hosts.jobs[victim].finish(linger=30)
    assert hosts.codes(3 - victim, 3) == [122, 122]


@pytest.mark.parametrize(("signalled", "killed"), [(1, 1), (1, 2), (2, 2)])
def test_a_save_outlasts_the_worker_of_any_hosts_rankguard(box, lab, signalled, killed):
    slow = STEPPER.replace("time.sleep(0.3)", "mark(f'saving{me()}'), await_file('go')")
    hosts = Hosts(box, lab, "--nnodes 2 --node-rank {number}", slow).start(1, 2)
    hosts.await_attempt(1, 1, 2).signal(signalled)
    for rank in range(4):
        box.marked(f"saving{rank}")
    hosts.guard(killed).children()[0].kill()
    time.sleep(3)  # past the TERM grace
    hosts.touch("go")
    assert hosts.codes(3 - killed) == [143] and hosts.codes(killed) != [0]
    assert sum("saved" in path.read_text() for path in box.dir.glob("log?")) == 4


@pytest.mark.parametrize("restarted", [False, True])
def test_a_host_whose_worker_is_killed_is_lost_and_not_signalled(box, lab, restarted):
    hosts = Hosts(box, lab, "--nnodes 1:2 --max-restarts 2 --warm --peer-timeout 8").start(1, 2)
    hosts.await_attempt(1, 1, 2)
    if restarted:
        hosts.touch("crash.1.0"), hosts.await_attempt(2, 1, 2)
    hosts.guard(2).children()[0].kill()
    assert hosts.codes(2) == [122]
    hosts.await_attempt(2 + restarted, 1).touch("done")
    assert hosts.codes(1) == [0]
    assert box.records()[-1]["attempts"][-2]["cause"]["kind"] == "node-lost"


def test_a_host_whose_ranks_are_heard_keeps_its_place_though_its_rankguard_is_silent(box, lab):
    hosts = Hosts(box, lab, "--nnodes 2 --peer-timeout 4").start(1, 2).await_attempt(1, 1, 2)
    worker = hosts.guard(2).children()[0]
    worker.suspend(), time.sleep(8), worker.resume(), time.sleep(2)
    hosts.touch("done")
    assert hosts.codes() == [0, 0] and not hosts.jobs[2].said


@pytest.mark.parametrize("beats_come_first", [False, True])
def test_a_host_that_was_cut_off_returns_though_its_connection_is_then_closed(
    box, lab, beats_come_first
):
    """As by the first host, when the word that it has been given up does not get through."""
    relay = start_proxy(box, lab)
    flags = "--nnodes 2 --node-rank {number} --rdzv-endpoint node3:29400 --max-restarts 1"
    hosts = Hosts(box, lab, f"{flags} --peer-timeout 8").start(1, 2).await_attempt(1, 1, 2)
    hosts.touch("mute"), time.sleep(5)
    if beats_come_first:
        (box.dir / "mute").unlink(), time.sleep(1.5)
    hosts.touch("close"), until(lambda: box.has("closed"))
    hosts.touch("crash.1.0")
    hosts.await_attempt(2, 1, 2).touch("done")
    assert hosts.codes() == [0, 0] and relay.process.poll() is None


def test_a_proxy_that_hangs_up_does_not_end_a_healthy_job(box, lab):
    start_proxy(box, lab)
    flags = "--nnodes 2 --node-rank {number} --rdzv-endpoint node3:29400 --peer-timeout 4"
    hosts = Hosts(box, lab, f"{flags} --checkpoint-timeout 1 --stop-timeout 2").start(1, 2)
    hosts.await_attempt(1, 1, 2).touch("close")
    time.sleep(17)  # past all of those timeouts
    hosts.touch("done")
    assert hosts.codes() == [0, 0] and not hosts.jobs[2].said


def test_a_host_waits_behind_an_ending_job_for_its_startup_timeout_and_no_longer(box, lab):
    slow = STEPPER.replace("time.sleep(0.3)", "mark('saving'), await_file('go')")
    hosts = Hosts(box, lab, "--nnodes 2", slow).start(1, 2).await_attempt(1, 1, 2)
    hosts.signal(1), box.marked("saving")
    assert hosts.start(3, flags="--startup-timeout 3").codes(3) == [124]
    assert "an earlier job there is still ending" in hosts.jobs[3].err
    hosts.touch("go")
    assert hosts.codes(1, 2) == [143, 143]


def test_with_no_restarts_the_others_exit_122_without_the_first_host(box, lab):
    hosts = Hosts(box, lab, NUMBERED).start(1, 2, 3).await_attempt(1, 1, 2, 3)
    lab.do("crash", "node1")
    assert hosts.codes(2, 3) == [122, 122] and "node-lost: node1: " in hosts.jobs[3].said[-1]


def test_a_job_that_waits_for_its_hosts_answers_subcommands(box, lab):
    hosts = Hosts(box, lab, "--nnodes 3").start(1)
    until(lambda: list(box.dir.glob("state/*/jobs/*.ticket")), "its ticket")
    assert "is waiting for its hosts" in lab.spawn(box, "rankguard", "status").finish().out
    lab.spawn(box, "rankguard", "stop", "--now").finish()
    hosts.jobs[1].finish().expect(143, "signal")


def test_strangers_change_nothing(box, lab):
    flood = """
        import socket
        def call():
            while True:
                try: return socket.create_connection(("node1", 29400))
                except OSError: time.sleep(0.05)
        held = []
        for number in range(3000):
            held = [*held[-900:], call()]
            held[-1].send(os.urandom(number % 3 * 40))
            if number == 500: open("flooding", "w")
        """
    hosts = Hosts(box, lab, "--nnodes 2").start(1)
    stranger = box.spawn([SCRIPT, "on", lab.dir, "node3", "python", box.write(flood, "flood.py")])
    until(lambda: box.has("flooding"))
    assert hosts.start(3, env={"RANKGUARD_KEY": "other"}).codes(3) == [125]
    assert "does not have this host's key" in hosts.jobs[3].err
    hosts.start(2).await_attempt(1, 1, 2)
    assert stranger.finish().code == 0
    hosts.touch("done")
    assert hosts.codes(1, 2) == [0, 0] and not hosts.jobs[1].said


def test_a_second_job_at_the_endpoint_is_refused_and_the_first_goes_on(box, lab):
    hosts = Hosts(box, lab, "--nnodes 2").start(1, 2).await_attempt(1, 1, 2)
    for flags, why in ("", "already has 2 hosts"), ("--rdzv-id b", "another job"):
        assert hosts.start(3, flags=flags).codes(3) == [125] and why in hosts.jobs[3].err
    hosts.touch("done")
    assert hosts.codes(1, 2) == [0, 0]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--nnodes 3", "--nnodes is 3 on node2, and 2 on node1"),
        ("--nproc-per-node 3", "--nproc-per-node is 3 on node2, and 2 on node1"),
        ("--node-rank 0", "node1 and node2 are both host 0"),
    ],
)
def test_hosts_that_disagree_all_say_so(box, lab, flags, why):
    hosts = Hosts(box, lab, "--nnodes 2 --node-rank {number}").start(1).start(2, flags=flags)
    assert hosts.codes() == [125, 125] and all(why in job.err for job in hosts.jobs.values())


def test_the_key_comes_from_a_state_folder_only_if_that_is_shared(box, lab):
    hosts, no_key = Hosts(box, lab, "--nnodes 2", ""), {"RANKGUARD_KEY": ""}
    assert hosts.start(1, env=no_key).codes() == [2] and "openssl rand" in hosts.jobs[1].err
    hosts.start(1, flags="--state-dir a", env=no_key).start(2, flags="--state-dir b", env=no_key)
    assert hosts.codes(2) == [2] and "openssl rand" in hosts.jobs[2].err
    assert hosts.start(2, flags="--state-dir a", env=no_key).codes() == [0, 0]
    assert (box.dir / "a/key").stat().st_mode & 0o777 == 0o600


def test_one_task_on_each_of_slurms_nodes_needs_no_more_flags(box, lab):
    line = re.findall(r"^srun .*", (ROOT / "docs/hosts.md").read_text(), re.M)[0]
    box.write("log(os.environ['LOCAL_RANK'] + os.uname().nodename)", "train.py")
    lab.spawn(box, *line.split(), env=AS_TYPED).finish().expect(0)
    assert [(box.dir / f"log{rank}").read_text() for rank in (7, 8)] == ["7node1\n", "0node2\n"]
    assert not list(box.dir.glob("state/*/launches/*"))


def test_an_endpoint_frees_the_inside_form_from_its_shared_folder(box, lab):
    task = "with rankguard.connect() as world: print(len(world.run(barrier)))"
    flags = "--state-dir", "off", "--rdzv-endpoint", ENDPOINT, "--report", "report.json"
    job = lab.start(box, task, *flags, env={"RANKGUARD_KEY": "k"}).finish()
    assert (job.code, job.out) == (0, "6\n"), job.err
    assert json.loads((box.dir / "report.json").read_text())["status"] == "FINISHED"
