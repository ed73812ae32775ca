"""Jobs on a real three-node Slurm cluster."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import pytest

import manual
from harness import AS_TYPED, LONG, PROGRAMS, ROOT, compiler, mpirun, until
from lab import PMI

forms = pytest.mark.parametrize("form", ["inside", "front"])
tracking = pytest.mark.parametrize("proctrack", ["pgid", "linuxproc"])
EXAMPLES = ROOT / "scripts/examples"
UP = "world = rankguard.connect(); world.run(lambda: mark(f'rank{me()}')); mark('up')\n"
PREEMPTION = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=9"""
SAVER = """
    world, got = rankguard.connect(), []
    signal.signal(signal.SIGTERM, lambda *_: got.append(1))
    world.run(me), mark("up")
    while not got: time.sleep(0.01)
    world.run(lambda: (time.sleep(3), log("saved")))
    """


@pytest.fixture
def proctrack():
    return "pgid"


@pytest.fixture
def lab(labs, proctrack):
    return labs(proctrack, conf=PREEMPTION)


def batch_line(form, *flags, command="python task.py"):
    words = " ".join(flags)
    if form == "front":
        return f"exec rankguard {words} srun --mpi=pmi2 {command}"
    return f"srun --mpi=pmi2 rankguard {words} {command}"


def documented(name):
    scripts = re.findall(r"```bash\n(#!.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    return next(script for script in scripts if f"--job-name={name} " in script)


@forms
def test_a_served_job_across_hosts(mpi, lab, form):
    source = """
        import socket, numpy
        def work(array):
            from mpi4py import MPI
            total = MPI.COMM_WORLD.allreduce(array.sum())
            return socket.gethostname(), os.environ["LOCAL_RANK"], total
        from mpi4py import MPI
        assert MPI.COMM_WORLD.size == 1 and os.environ["SLURM_JOB_ID"]
        places = [(f"node{1 + r // 2}", str(r % 2), 6e5) for r in range(6)]
        assert rankguard.connect().run(work, numpy.ones(100_000)) == places
        """
    job = lab.start(mpi, source, form=form, srun=("-N3", "--ntasks-per-node", "2")).finish()
    assert not job.expect(0).said
    lab.assert_no_shared_memory()


@pytest.mark.parametrize(("form", "kill"), [("inside", "-K0"), ("inside", "-K"), ("front", "-K")])
@pytest.mark.parametrize(
    ("fault", "code", "kind"),
    [("1 / 0", 1, "batch-failed"), ("os.kill(os.getpid(), 9)", 137, "rank-died")],
)
def test_srun_returns_the_first_cause(mpi, lab, form, kill, fault, code, kind):
    source = f"rankguard.connect().run(lambda: {fault} if me() == 4 else barrier())"
    job = lab.start(mpi, source, *LONG, form=form, srun=("-N3", "-n6", kill))
    job.finish().expect(code, kind, rank=4)
    lab.assert_no_shared_memory()


@pytest.mark.parametrize("protocol", ["none", "wrong"])
@pytest.mark.parametrize("each", [(), ("--each",)])
def test_the_wrong_mpi_option_is_named(mpi, lab, protocol, each):
    wrong = "--mpi=pmix" if mpi.build == "mpich" else "--mpi=pmi2"
    srun = ("-N2", "-n2", "--mpi=none" if protocol == "none" else wrong)
    job = lab.start(mpi, "barrier(); hang()" if each else "hang()", *each, *LONG, srun=srun)
    assert PMI[mpi.build] in job.finish().expect(125, "setup-failed").record["cause"]["hint"]


def test_with_kill_on_bad_exit_a_slow_rank_does_not_change_the_code(box, lab):
    source = """
        if me() == 1: await_file("slow"), sys.exit(93)
        signal.signal(15, lambda *_: (time.sleep(2), sys.exit(0))), mark("slow"), hang()
        """
    job = lab.start(box, source, "--each", srun=("-N2", "-n2", "-K"))
    job.finish().expect(93, "task-failed", rank=1)


@pytest.mark.parametrize(("fault", "code"), [("1 / 0", 1), ("sys.exit(7)", 7)])
def test_an_unchanged_mpi4py_script(mpi, lab, fault, code):
    source = f"barrier()\nif me() == 3: {fault}\nbarrier()"
    lab.start(mpi, source, "--each", *LONG).finish().expect(code, "task-failed", rank=3)
    lab.assert_no_shared_memory()


@forms
def test_mpirun_inside_an_allocation(mpi, lab, form):
    mpi.write("import socket; print(sorted(set(rankguard.connect().run(socket.gethostname))))")
    launcher = " ".join(mpirun(mpi.build)) + " -n 3"
    line = f"{launcher} rankguard" if form == "inside" else f"rankguard {launcher}"
    job, job_id = lab.submit(mpi, f"{line} python task.py", "-N3", "-n3")
    assert lab.await_end(job_id) == "COMPLETED", (mpi.dir / "output").read_text()
    assert "['node1', 'node2', 'node3']" in (mpi.dir / "output").read_text()
    job.finish().expect(0)


def test_a_batch_script_without_srun_stays_on_its_host(mpi, lab):
    mpi.write("import socket; print(rankguard.connect().run(socket.gethostname))")
    script = "rankguard python task.py && rankguard -n 3 python task.py"
    job, job_id = lab.submit(mpi, script, "-N3", "-n6")
    assert lab.await_end(job_id) == "COMPLETED", (mpi.dir / "output").read_text()
    assert (mpi.dir / "output").read_text() == f"{['node1']}\n{['node1'] * 3}\n"
    job.finish()


def test_sruns_options_pass_in_every_spelling(box, lab):
    srun = (
        "-lN",
        "2",
        "--ntasks=2",
        "--job-n",
        "odd name",
        "-K1",
        "-Q",
        "--export=ALL,A=b",
        "--exact",
    )
    source = "print(os.environ['SLURM_JOB_NAME'], os.environ['A'])"
    job = lab.start(box, source, "--each", form="front", srun=srun).finish().expect(0)
    assert sorted(job.out.splitlines()) == ["0: odd name b", "1: odd name b"]
    bare = lab.spawn(box, "rankguard", "--each", "srun", "-N2", "--export=NONE", "/bin/true")
    bare.finish().expect(0)


@pytest.mark.parametrize("how", ["partition", "crash"])
@pytest.mark.parametrize(("form", "node"), [(f, n) for f in ("inside", "front") for n in (1, 2)])
def test_a_lost_node_is_named_and_both_sides_clean_up(box, lab, form, node, how):
    flags = ("--peer-timeout", "3", "--term-grace", "1")
    job = lab.start(box, UP + "world.run(hang)", *flags, form=form, srun=("-N3", "-n6", "-W3"))
    box.marked("up")
    lab.do(how, f"node{node}")
    until(lambda: job.record["finished_at"], "the record")
    until(lambda: all(p.info["name"] == "srun" for p in job.survivors()), "the ranks to go")
    if form == "front":
        job.finish().expect(122, "node-lost")
    else:
        if how == "partition":
            lab.do("heal", f"node{node}")
        assert job.finish().code != 0
    assert (job.record["exit_code"], job.record["cause"]["host"]) == (122, f"node{node}")
    assert any(f"node{node}" in line for line in job.said)


@pytest.mark.parametrize("node", ["node1", "node2"])
def test_mpichs_mpiexec_does_not_wait_for_a_lost_node(box, lab, node):
    launch = ["salloc", "-N3", *mpirun("mpich"), "-n", "3", "rankguard"]
    flags, task = ("--peer-timeout", "3", "--term-grace", "1"), box.write(UP + "world.run(hang)")
    job = lab.spawn(box, *launch, *flags, "python", task)
    box.marked("up")
    lab.do("partition", node)
    until(lambda: job.process.poll() is not None, "mpiexec to end")
    assert any(node in line for line in job.said)
    waiting = ("srun", "hydra_pmi_proxy")  # mpiexec's own, which stay until the node is back
    until(lambda: all(p.info["name"] in waiting for p in job.survivors()), "the ranks to go")
    lab.do("heal", node)
    job.finish(linger=60).expect(122, "node-lost")


@pytest.mark.long
def test_hosts_with_extra_interfaces_and_loopback_names_need_no_set_up(box, lab):
    hosts = lab.dir / "own-hosts"
    for node in lab.nodes:  # the same dead-end address on every host, as a container bridge has
        lab.do("on", node, "ip", "link", "add", "br0", "type", "bridge")
        lab.do("on", node, "ip", "address", "add", "10.78.0.1/24", "dev", "br0")
        lab.do("on", node, "ip", "link", "set", "br0", "up")
    hosts.write_text("127.0.0.1 localhost\n127.0.1.1 node1 node2 node3\n")
    script = box.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo"), dist.barrier(), dist.destroy_process_group()
        """)
    wrapper = ["unshare", "-m", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]
    argv = ["srun", "-N3", *wrapper, "rankguard", "--each"]
    lab.spawn(box, *argv, "python", script).finish().expect(0)
    lab.spawn(box, *argv, "--interface", "eth0", "true").finish().expect(0)
    # However late the others start, they find rank 0's ticket, and give up before rank 0 does.
    script = """
        test $SLURM_PROCID = 0 && exec "$@" --startup-timeout off true
        until test -e state/rankguard/launches/slurm-*; do sleep 0.05; done
        "$@" --startup-timeout 2 true; echo $?
        """
    line = ["sh", "-c", script, "sh", "rankguard", "--each", "--interface", "br0"]
    wrong = lab.spawn(box, "srun", "-N3", *wrapper, *line)
    until(lambda: wrong.out == "124\n" * 2, "the others to give up")
    lab.do("run", "scancel", "--signal=TERM", wrong.record["slurm_job"])
    assert wrong.finish().err.count("--interface") == 2 and "--state-dir" not in wrong.err


def test_a_state_folder_that_is_not_shared_warns_and_ends(box, lab):
    flags = ("--state-dir", lab.dir / "tmp/state", "--startup-timeout", "14", "--each")
    job = lab.start(box, "", *flags, srun=("-N2",)).finish()
    assert job.code == 124 and "--state-dir" in job.said[0] and "in front" in job.said[0]


def test_a_stale_file_from_an_earlier_step_is_not_trusted(box, lab):
    first = lab.start(box, "mark('up'); await_file('go')", "--each", srun=("-N1",))
    box.marked("up")
    (ticket,) = (box.dir / "state/rankguard/jobs").glob("*.ticket")
    stale = ticket.read_text()
    (box.dir / "go").touch()
    first.finish()
    launches = box.dir / "state/rankguard/launches"
    launches.mkdir()
    (launches / f"slurm-lab-{int(first.record['slurm_job']) + 1}-0-0").write_text(stale)
    late = ["sh", "-c", '[ $SLURM_PROCID = 0 ] && sleep 2; exec "$@"', "sh"]
    lab.spawn(box, "srun", "-N2", *late, "rankguard", "--each", "true").finish().expect(0)
    assert not list(launches.iterdir())


@tracking
@forms
def test_suspension_longer_than_the_peer_timeout(box, lab, form):
    job = lab.start(box, UP + "world.run(await_file, 'go')", "--peer-timeout", "4", form=form)
    box.marked("up")
    lab.do("run", "scontrol", "suspend", job.record["slurm_job"])
    time.sleep(8)
    lab.do("run", "scontrol", "resume", job.record["slurm_job"])
    (box.dir / "go").touch()
    job.finish().expect(0)


@tracking
@forms
@pytest.mark.parametrize("ending", ["CANCELLED", "TIMEOUT"])
def test_slurms_own_endings_leave_time_to_save(box, lab, form, ending):
    box.write(SAVER)
    job, job_id = lab.submit(box, batch_line(form), "-N3", "-n3", "--time=10")
    box.marked("up")
    if ending == "CANCELLED":
        lab.do("run", "scancel", job_id)
    else:
        lab.do("run", "scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    assert lab.await_end(job_id) == ending
    record = job.finish(linger=15).record
    assert (record["status"], record["exit_code"]) == ("KILLED", 143), (
        box.dir / "output"
    ).read_text()
    assert all(box.has(f"log{rank}") for rank in range(3))


@forms
@pytest.mark.parametrize("ending", ["CANCELLED", "TIMEOUT"])
def test_slurms_own_endings_keep_the_stacks_of_a_hang(box, lab, form, ending):
    box.write("def stuck_here(): time.sleep(3), mark(f'up{me()}'), hang()\nstuck_here()")
    job, job_id = lab.submit(box, batch_line(form, "--each"), "-N3", "-n3", "--time=10")
    until(lambda: all(box.has(f"up{rank}") for rank in range(3)))
    update = ("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    lab.do("run", *(("scancel", job_id) if ending == "CANCELLED" else update))
    assert lab.await_end(job_id) == ending
    with open(job.finish(linger=15).record["stacks"]) as stacks:
        assert stacks.read().count("in stuck_here") == 3


@forms
def test_a_hang_in_an_unchanged_job_is_named_with_its_host_and_logs_are_kept(box, lab, form):
    flags = "--each --stall-timeout 8 --stall-start-timeout 2m --label --log-dir logs"
    trainer = f"python {ROOT}/scripts/benchmarks/trainer.py --fault gil --rank 2"
    job, job_id = lab.submit(box, batch_line(form, flags, command=trainer), "-N3", "-n3")
    assert lab.await_end(job_id) == "FAILED"
    cause = job.finish(linger=15).record["cause"]
    assert (cause["rank"], cause["host"]) == (2, lab.nodes[2]) and "in stuck" in cause["detail"]
    assert "[1] still alive" in (box.dir / "output").read_text()
    assert box.call("rankguard", "logs", job_id, "--rank", "1").out.startswith("still alive\n")


def test_usr1_to_one_rank_stops_all_at_one_step(box, lab):
    source = """
        import itertools
        for step in itertools.count():
            if rankguard.should_stop(step): break
            barrier()
            if step == 3: mark(f"rank{me()}")
        print(step)
        """
    job = lab.start(box, source, "--each", srun=("-N3",))
    lab.do("on", "node3", "kill", "-USR1", box.marked("rank2")["parent"])
    steps = job.finish().expect(0, "notice").out.split()
    assert len(steps) == 3 and len(set(steps)) == 1


def test_two_steps_on_one_node_are_apart(box, lab):
    box.write(
        "world = rankguard.connect(); world.run(mark, sys.argv[1]); world.run(await_file, 'go')"
    )
    step = "srun --mpi=pmi2 --overlap -n2 rankguard --report {0}.json python task.py {0} &\n"
    job, job_id = lab.submit(box, step.format("a") + step.format("b") + "wait", "-N1", "-n4")
    box.marked("b")
    lab.do("on", "node1", "kill", "-9", box.marked("a")["pid"])
    until(lambda: json.loads((box.dir / "a.json").read_text())["finished_at"], "step a")
    (box.dir / "go").touch()
    lab.await_end(job_id), job.finish()
    codes = [json.loads((box.dir / f"{name}.json").read_text())["exit_code"] for name in "ab"]
    assert codes == [137, 0]


@forms
@pytest.mark.parametrize(
    ("ending", "requeued"),
    [
        ("notice", True),
        ("preempt", True),
        ("limit", True),
        ("scancel", False),
        ("crash", False),
        ("stop", False),
    ],
)
def test_what_requeues(box, lab, form, ending, requeued):
    box.write("""
        rankguard.should_stop(), mark("up")
        while not rankguard.should_stop(): time.sleep(0.01), os.path.exists("crash") and sys.exit(3)
        """)
    line = batch_line(form, "--each", "--requeue", "2")
    job, job_id = lab.submit(box, line, "-N3", "--exclusive", "--partition=low", "--time=10")
    box.marked("up")
    actions = {
        "notice": ["scancel", "--signal=USR1", job_id],
        "preempt": [
            "sbatch",
            "-N3",
            "--exclusive",
            "-p",
            "high",
            "-o",
            "/dev/null",
            "--wrap",
            "true",
        ],
        "limit": ["scontrol", "update", f"JobId={job_id}", "EndTime=now+1"],
        "scancel": ["scancel", job_id],
        "crash": ["touch", "crash"],
        "stop": ["rankguard", "stop", job_id],
    }
    assert lab.spawn(box, *actions[ending]).finish().code == 0
    until(lambda: job.record["finished_at"], "the record")
    lab.await_end(job_id), job.finish(linger=15)
    assert lab.field(job_id, "Restarts") == str(int(requeued)), (box.dir / "output").read_text()


def test_requeues_are_counted_and_need_slurms_commands(box, lab):
    box.write("while not rankguard.should_stop(): time.sleep(0.01)")
    start = "$(which rankguard) --each --requeue 2 --exit-after 0.1s $(which python) task.py\n"
    job, job_id = lab.submit(box, f"SLURM_RESTART_COUNT=2 {start}PATH=/nowhere {start}")
    assert lab.await_end(job_id) == "COMPLETED"
    job.finish()
    output = (box.dir / "output").read_text()
    assert "done 2 times" in output and "needs squeue and scontrol" in output


def test_exit_margin_asks_slurm_for_the_time_limit(box, lab):
    source = "while not rankguard.should_stop(): time.sleep(0.01)"
    flags = ("--each", "--exit-margin", "57s")
    job = lab.start(box, source, *flags, form="front", srun=("-N2", "-t1")).finish()
    assert job.expect(0, "notice").seconds > 1


@pytest.mark.parametrize("name", ["search", "inside"])
def test_the_manuals_batch_scripts(box, lab, name):
    shutil.copy(EXAMPLES / "search.py", box.dir)
    job, job_id = lab.submit(box, documented(name), env=AS_TYPED)
    assert lab.await_end(job_id) == "COMPLETED"
    assert json.loads((box.dir / f"{name}.json").read_text())["status"] == "FINISHED"
    job.finish()


def test_the_manuals_training_script_saves_before_its_limit_and_is_requeued(box, lab):
    shutil.copy(EXAMPLES / "train.py", box.dir)
    job, job_id = lab.submit(box, documented("train").replace("--time=2", "--time=20"))
    until(lambda: box.records() and job.record["phases"], "training")
    lab.do("run", "scontrol", "update", f"JobId={job_id}", "EndTime=now+60")
    assert lab.await_end(job_id) == "PENDING"
    steps = re.findall(r"stopped at step (\d+)", (box.dir / "output").read_text())
    assert len(steps) == 3 and len(set(steps)) == 1 and box.has("checkpoint.pt")
    record = job.finish(linger=15).record
    assert (record["status"], record["cause"]["kind"]) == ("KILLED", "notice")


def test_training_across_nodes_matches_torchrun(box, lab):
    train = [EXAMPLES / "train.py", "--steps", "30", "--checkpoint"]
    ours = lab.spawn(box, "rankguard", "--each", "srun", "-N3", "python", *train, "a.pt")
    ours.finish().expect(0)
    theirs = lab.spawn(
        box, "torchrun", "--standalone", "--nproc-per-node=3", *train, "b.pt"
    ).finish()
    assert "step 30 with loss" in ours.out
    assert sorted(ours.out.splitlines()) == sorted(theirs.out.splitlines())


@pytest.mark.long
def test_a_hung_training_job_can_be_looked_into_and_ends_with_the_stack(box, lab):
    flags = ("--each", "--stall-timeout", "15", "--stall-start-timeout", "2m", "--term-grace", "1")
    job = lab.spawn(
        box, "srun", "-N3", "rankguard", *flags, "python", EXAMPLES / "train.py", "--hang", "1"
    )

    def steps():
        live = json.loads(lab.spawn(box, "rankguard", "status", "--json").finish().out)["live"]
        return live and [rank.get("step") for rank in live["ranks"]]

    until(lambda: steps() == [20] * 3, "the hang")
    stacks = lab.spawn(box, "rankguard", "stacks", job.record["slurm_job"]).finish().out
    assert stacks.startswith("== rank 1 ==") and "== ranks 0,2 ==" in stacks
    job.finish().expect(123, "stall", rank=1)
    assert re.search(r'train.py", line \d+ in main', job.err)


@pytest.mark.parametrize(("option", "code"), [("--mpi=pmi2", 0), ("--mpi=none", 1)])
def test_doctor_checks_every_host(box, lab, option, code):
    job = lab.spawn(box, "srun", "-N3", "-n6", option, "rankguard", "doctor").finish()
    assert job.code == code and all(f"{node}  ok" in job.out for node in lab.nodes), job.out
    assert ("6 ranks on node1, node2, node3" if code == 0 else "srun --mpi=pmi2") in job.out
    if code == 0:  # the trial makes every host wait for rank 0
        assert job.out.index("their defaults") < min(job.out.index(f"{n}  ok") for n in lab.nodes)


def test_a_signal_in_front_while_srun_waits_in_the_queue(box, lab):
    lab.submit(box, "sleep 100", "-N3", "--exclusive")
    job = lab.start(box, "", "--startup-timeout", "0.5", form="front")
    until(lambda: "queued" in job.err, "srun to queue")
    time.sleep(1)
    job.signal(signal.SIGTERM)
    job.finish().expect(143, "signal")


@pytest.mark.root
def test_a_kill_for_memory_is_called_that(box):
    lines = [line.strip().split(":", 2) for line in open("/proc/self/cgroup")]  # noqa: SIM115
    if own := next((path for _, names, path in lines if "memory" in names.split(",")), None):
        group, limit = f"/sys/fs/cgroup/memory{own}/test-{os.getpid()}", "memory.limit_in_bytes"
    else:
        group, limit = f"/sys/fs/cgroup/test-{os.getpid()}", "memory.max"
    os.mkdir(group)
    try:
        script = f'echo 400M >{group}/{limit}; echo $$ >{group}/cgroup.procs; exec "$@"'
        source = "rankguard.connect().run(lambda: me() and [b'x' * 10**7 for _ in range(300)])"
        argv = ["sh", "-c", script, "sh", "rankguard", "-n", "2", "python", box.write(source)]
        assert "out of memory" in box.call(*argv).expect(137, "rank-died", rank=1).err
    finally:
        os.rmdir(group)


@tracking
@forms
def test_a_notice_that_slurm_sends_stops_all_at_one_step_and_is_handled_once(box, lab, form):
    source = """
        import itertools
        if me() == 0: signal.signal(signal.SIGUSR1, lambda *_: log("handled"))
        for step in itertools.count():
            if rankguard.should_stop(step): break
            barrier()
            if step == 3: mark(f"rank{me()}")
        time.sleep(1), log(step)
        """
    box.write(source)
    job, job_id = lab.submit(box, batch_line(form, "--each"), "-N3")
    for rank in range(3):
        box.marked(f"rank{rank}")
    lab.do("run", "scancel", "--signal=USR1", job_id)
    assert lab.await_end(job_id) == "COMPLETED", (box.dir / "output").read_text()
    job.finish().expect(0, "notice")
    first, second, third = ((box.dir / f"log{rank}").read_text() for rank in range(3))
    assert first == "handled\n" + second and second == third


@forms
def test_a_monitor_that_slurm_would_kill_is_ended_at_once(box, lab, form):
    source = "subprocess.Popen('while :; do date; sleep 0.1; done', shell=True)"
    job = lab.start(box, source, "--each", *LONG, form=form, srun=("-n2",)).finish()
    assert "ended these processes, which the job had left running" in job.expect(0).err


@pytest.mark.parametrize(("proctrack", "start"), [("linuxproc", "env"), ("pgid", "setsid")])
def test_an_upload_that_slurm_would_leave_alone_finishes(box, lab, start):
    source = f"subprocess.Popen(['{start}', 'sh', '-c', 'sleep 7; touch sent']), time.sleep(0.5)"
    lab.start(box, source, "--each", srun=("-n1",)).finish().expect(0)
    assert box.has("sent")


def test_where_slurms_settings_cannot_be_read_a_monitor_has_the_stop_timeout(box, lab):
    line = "env", "SLURM_CONF=/nowhere", "rankguard", "--each", "--stop-timeout", "3"
    job = lab.spawn(box, "srun", *line, "sh", "-c", "while :; do date; sleep 0.1; done &")
    job.finish().expect(124, "deadline")


def test_the_tutorials_last_step_and_the_mpi_pages_script(box, lab):
    (box.dir / "pi.py").write_text(manual.blocks("docs/tutorial.md", "python")[0])
    (box.dir / "job.sh").write_text(manual.blocks("docs/tutorial.md", "bash")[0])
    command, shown = manual.steps("docs/tutorial.md")[-1]
    submitted = lab.spawn(box, *command.split(), env=AS_TYPED)
    assert submitted.process.wait() == 0
    manual.assert_shows(submitted.out, shown)
    assert lab.await_end(number := submitted.out.split()[-1]) == "COMPLETED"
    assert "step 7: pi is about 3.1" in box.read(f"slurm-{number}.out")
    assert "FINISHED" in box.call("rankguard", "report", number).out
    subprocess.run([compiler("mpich"), "-o", box.dir / "solver", PROGRAMS / "ring.c"], check=True)
    job, number = lab.submit(box, manual.blocks("docs/mpi.md", "bash")[0], env=AS_TYPED)
    assert lab.await_end(number) == "COMPLETED" and len(job.record["time_in_mpi"]) == 8
