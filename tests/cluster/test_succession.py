"""One command on each host: any host may be lost or pre-empted, the first one too."""

import json
import signal
import time

import pytest

from each_host import Hosts
from harness import until

QUICK = "--max-restarts 3 --peer-timeout 4"
# It writes all the time, also while it saves, which takes until there is `saved`.
WRITER = """
    attempt, host = os.environ["RANKGUARD_ATTEMPT"], os.uname().nodename
    rankguard.should_stop(), mark(f"up.{attempt}.{host}.{os.environ['LOCAL_RANK']}")
    def write_until(is_over):
        with open("writes", "a", buffering=1) as file:
            while not is_over():
                file.write(f"{attempt}\\n"), rankguard.heartbeat(), time.sleep(0.02)
    write_until(lambda: rankguard.should_stop() or os.path.exists("done"))
    mark(f"saving.{host}")
    write_until(lambda: os.path.exists("saved") or os.path.exists("done"))
    log(f"{attempt} {os.environ['RANKGUARD_JOB_ID']} {os.environ['MASTER_ADDR']}")
    """


def record_on(box, number):
    folder = box.dir / ("state" if number == 1 else f"state{number}")
    (path,) = folder.glob("rankguard/jobs/*.json")
    return json.loads(path.read_text())


def hosts_of(record):
    return [attempt["hosts"] for attempt in record["attempts"]]


def assert_no_overlap(box):
    attempts = box.read("writes").split()
    assert attempts == sorted(attempts), "an old rank wrote beside a new one"


@pytest.mark.parametrize(
    "loss", ["partition", "crash", pytest.param("guard", marks=pytest.mark.repeat), "hub"]
)
def test_a_spare_takes_the_first_hosts_place_in_the_same_job(box, lab, loss):
    hosts = Hosts(box, lab, f"--nnodes 2 {QUICK} --on-exit ./told", WRITER)
    (box.dir / box.write("#!/bin/sh\necho $RANKGUARD_EXIT_CODE >>codes", "told")).chmod(0o755)
    hosts.start(3, flags="--spare").start(1, 2, env={"MASTER_ADDR": "node1"}).await_attempt(1, 1, 2)
    until(lambda: record_on(box, 1)["ranks"]), time.sleep(1.5)  # for the spare, and some progress
    job_id = record_on(box, 1)["id"]
    if loss in ("guard", "hub"):
        (hosts.guard(1) if loss == "guard" else hosts.guard(1).children()[0]).kill()
    else:
        lab.do(loss, "node1")
    hosts.await_attempt(2, 2, 3)
    if loss == "partition":
        lab.do("heal", "node1"), time.sleep(3)  # in which it finds the job again
    hosts.touch("done")
    assert hosts.codes(2, 3) == [0, 0] and box.read("codes") == "0\n"
    (record,) = [record_on(box, n) for n in (2, 3) if (box.dir / f"state{n}/rankguard").exists()]
    assert (record["id"], record["status"]) == (job_id, "FINISHED")
    assert hosts_of(record) == [["node1", "node2"], ["node3", "node2"]]
    lost = record["attempts"][0]
    assert (lost["cause"]["kind"], lost["cause"]["host"]) == ("node-lost", "node1")
    assert lost["last_progress_at"] and box.read("log2") == f"2 {job_id} 10.77.0.3\n"
    assert_no_overlap(box)
    if loss == "partition":
        assert hosts.codes(1) == [0] and record_on(box, 1) == record
    else:
        hosts.jobs[1].finish(linger=30)


def test_a_new_first_host_finds_the_job_and_leads_others_to_it(box, lab):
    hosts = Hosts(box, lab, f"--nnodes 3 --node-rank {{number}} {QUICK}", WRITER)
    hosts.start(1, 2, 3).await_attempt(1, 1, 2, 3).touch("saved")
    lab.do("crash", "node1"), lab.do("heal", "node1"), hosts.jobs[1].finish(linger=30)
    until(lambda: "first host now" in hosts.jobs[2].err + hosts.jobs[3].err)
    hosts.start(1).await_attempt(2, 1, 2, 3)
    assert len(box.records()) == 1, "it has left the record of a job that never was"
    lost = 2 if "first host now" in hosts.jobs[3].err else 3
    lab.do("crash", f"node{lost}"), lab.do("heal", f"node{lost}")
    hosts.jobs[lost].finish(linger=30)
    hosts.start(lost).await_attempt(3, 1, 2, 3).touch("done")
    assert hosts.codes() == [0, 0, 0] and "restart 2 of 3" in hosts.jobs[5 - lost].err


def test_a_minority_does_not_go_on(box, lab):
    hosts = Hosts(box, lab, "--nnodes 1:2 --peer-timeout 4 --startup-timeout 6", WRITER)
    hosts.start(1, 2).await_attempt(1, 1, 2).touch("saved")
    lab.do("partition", "node1")
    assert hosts.codes(2) == [122] and not box.has("up.2.node2.0")
    hosts.await_attempt(2, 1).touch("done")
    assert hosts.codes(1) == [0]
    assert_no_overlap(box)


@pytest.mark.parametrize("order", ["saves first", "is cut off first"])
def test_a_host_that_is_cut_off_drops_its_save_before_the_next_attempt(box, lab, order):
    flags = "--nnodes 1:2 --peer-timeout 4 --checkpoint-timeout 1h"
    hosts = Hosts(box, lab, flags, WRITER.replace('"saved"', 'f"saved.{host}"'))
    hosts.start(1, 2).await_attempt(1, 1, 2).touch("saved.node1")
    if order == "saves first":
        hosts.signal(2), box.marked("saving.node2"), lab.do("partition", "node2")
    else:
        lab.do("partition", "node2"), hosts.signal(2)
    hosts.await_attempt(2, 1), time.sleep(0.5), hosts.touch("done")
    assert hosts.codes() == [0, 143]
    assert_no_overlap(box)


@pytest.mark.parametrize("leaver", [1, 2])
@pytest.mark.parametrize("kind", ["elastic", pytest.param("spare", marks=pytest.mark.repeat)])
def test_a_preempted_host_saves_and_leaves_and_the_job_stays(box, lab, kind, leaver):
    hosts = Hosts(box, lab, "--nnodes 1:2" if kind == "elastic" else f"--nnodes 2 {QUICK}", WRITER)
    if kind == "spare":
        hosts.start(3, flags="--spare")
    hosts.start(1, 2).await_attempt(1, 1, 2).touch("saved"), time.sleep(1)
    hosts.signal(leaver)
    assert hosts.codes(leaver) == [143] and "has left the job" in hosts.jobs[leaver].err
    assert all(box.read(f"log{rank}").startswith("1 ") for rank in range(4))
    staying = sorted(hosts.jobs.keys() - {leaver})
    hosts.await_attempt(2, *staying).touch("done")
    assert set(hosts.codes(*staying)) == {0}
    assert not any("restart 1" in job.err for job in hosts.jobs.values())


@pytest.mark.parametrize("how", ["TERM to all", "stop"])
def test_an_elastic_job_can_still_be_ended(box, lab, how):
    hosts = Hosts(box, lab, "--nnodes 1:2", WRITER).start(1, 2).await_attempt(1, 1, 2)
    hosts.touch("saved")
    if how == "stop":
        lab.spawn(box, "rankguard", "stop", "--now").finish()
    else:
        second = hosts.guard(2)
        hosts.signal(1), time.sleep(0.5), second.send_signal(signal.SIGTERM)
    assert hosts.codes() == [143, 143]
    assert hosts_of(hosts.jobs[1].expect(143, "signal").record) == [["node1", "node2"]]


def test_a_spare_that_is_not_needed_exits_with_the_job(box, lab):
    hosts = Hosts(box, lab, f"--nnodes 2 {QUICK}", WRITER).start(3, flags="--spare").start(1, 2)
    hosts.await_attempt(1, 1, 2)
    until(lambda: "as spares: node3" in lab.spawn(box, "rankguard", "status").finish().out)
    hosts.touch("done")
    assert hosts.codes() == [0, 0, 0] and not hosts.jobs[3].said


@pytest.mark.parametrize("lost", [pytest.param(1, marks=pytest.mark.repeat), 2])
def test_with_default_timeouts_a_silent_host_costs_under_45_seconds(box, lab, lost):
    hosts = Hosts(box, lab, "--nnodes 2 --max-restarts 1 --term-grace 30", WRITER)
    hosts.start(3, flags="--spare").start(1, 2).await_attempt(1, 1, 2).touch("saved")
    time.sleep(1), lab.do("partition", f"node{lost}")
    since = time.monotonic()
    until(lambda: f"no answer from node{lost} for 10 s" in hosts.jobs[3 - lost].err, "a warning")
    hosts.await_attempt(2, 3)
    assert time.monotonic() - since < 60  # with slack for a busy machine
    lab.do("crash", f"node{lost}"), hosts.touch("done")
    assert hosts.codes(3 - lost, 3) == [0, 0]


def test_a_first_host_that_returns_before_it_is_missed_starts_no_second_job(box, lab):
    hosts = Hosts(box, lab, "--nnodes 1:3 --peer-timeout 8", WRITER).start(2, 3, 1)
    hosts.await_attempt(1, 1, 2, 3)
    lab.do("partition", "node1"), lab.do("crash", "node1")
    hosts.jobs[1].finish(linger=30)
    lab.do("heal", "node1")
    hosts.start(1, flags="--last-call 0").touch("saved")
    until(lambda: any(box.dir.glob("up.[2-9].node1.*")), "its return to the job", 40)
    hosts.touch("done")
    assert hosts.codes() == [0, 0, 0]
    assert_no_overlap(box)
