"""--requeue, --exit-margin and the subcommands touch only their own Slurm job."""

import os
import shutil
import time

import pytest

from harness import until

POLL = """
    rankguard.should_stop(), mark("up" + os.environ.get("NAME", ""))
    while not rankguard.should_stop(): time.sleep(0.02)
    """
LEAVES = "rankguard --each --requeue 1 --exit-after 0.1s"


@pytest.fixture
def lab(labs):
    # Only the backfill scheduler starts heterogeneous jobs.
    return labs(nodes=2, conf="SchedulerParameters=batch_sched_delay=0,bf_interval=1")


def output(box):
    return (box.dir / "output").read_text()


def test_an_arrays_last_task_requeues_only_itself(box, lab):
    box.write(POLL)
    script = """
        export NAME=$SLURM_ARRAY_TASK_ID SQUEUE_USERS=nobody
        [ $NAME = 2 ] && until [ -e go ]; do sleep 0.05; done
        exec rankguard --each --requeue 1 --exit-margin 10m python task.py
        """
    job, array = lab.submit(box, script, "--array=1-2", "--time=60", "--open-mode=append")
    box.marked("up1")
    lab.do("run", "scontrol", "update", f"JobId={array}_2", "TimeLimit=9")
    (box.dir / "go").touch()
    assert lab.await_end(f"{array}_2") == "PENDING", output(box)
    assert f"requeueing Slurm job {array}_2:" in output(box)
    assert [lab.field(f"{array}_1", name) for name in ("JobState", "Restarts")] == ["RUNNING", "0"]
    assert "KILLED" in lab.spawn(box, "rankguard", "status", f"{array}_2").finish().out
    assert lab.spawn(box, "rankguard", "stop", f"{array}_1").finish().code == 0
    assert lab.await_end(f"{array}_1") == "COMPLETED"
    job.finish(linger=15)


def test_a_job_that_an_arrays_task_submitted_is_not_taken_for_that_task(box, lab):
    box.write(POLL)
    (box.dir / "next.sh").write_text(f"#!/bin/sh\nNAME=next exec {LEAVES} python task.py")
    script = """
        sbatch --parsable --output=next.out --hold next.sh > next
        exec rankguard --each python task.py
        """
    job, array = lab.submit(box, script, "--array=7")
    box.marked("up")
    follower = (box.dir / "next").read_text().strip()
    lab.do("run", "scontrol", "release", follower)
    assert lab.await_end(follower) == "PENDING" and lab.field(array, "Restarts") == "0"
    assert "RUNNING" in lab.spawn(box, "rankguard", "report", f"{array}_7").finish().out
    lab.do("run", "scancel", array), lab.await_end(array), job.finish(linger=15)


def test_a_heterogeneous_job_is_requeued_whole(box, lab):
    box.write(POLL)
    line = f"srun --het-group=1 {LEAVES} --exit-margin 1s python task.py"
    job, job_id = lab.submit(box, f"#SBATCH -n1 -t9\n#SBATCH hetjob\n#SBATCH -n1 -t9\n{line}")
    assert lab.await_end(job_id) == "PENDING", output(box)
    assert "does nothing" not in output(box)
    job.finish(linger=15)


def test_a_requeue_waits_for_another_step_to_save(box, lab):
    box.write(POLL), box.write("mark('slow'), await_file('go'), log('saved')", "slow.py")
    script = f"""
        srun --exact -n1 rankguard --each python slow.py &
        until [ -e slow ]; do sleep 0.05; done
        srun --exact -n1 {LEAVES} python task.py
        wait
        """
    job, job_id = lab.submit(box, script, "-n2")
    box.marked("up"), until(lambda: "requeueing" in output(box), "a word of the requeue")
    assert "before requeueing" in output(box) and lab.field(job_id, "JobState") == "RUNNING"
    (box.dir / "go").touch()
    assert lab.await_end(job_id) == "PENDING" and box.has("log0")
    job.finish(linger=15)


def test_a_job_that_is_not_a_batch_job_says_so_and_succeeds(box, lab):
    job = lab.start(box, POLL, *LEAVES.split()[1:], srun=("-n2",)).finish().expect(0, "notice")
    assert "not a Slurm batch job" in job.err and "requeueing" not in job.err


def test_no_rank_gives_up_on_the_hub_while_squeue_is_slow(box, lab):
    (box.dir / "bin").mkdir()
    slow = f'#!/bin/sh\nsleep 8\nexec {shutil.which("squeue")} "$@"'
    # The requeue itself would end the step before its exit code could be seen.
    for name, script in {"squeue": slow, "scontrol": '#!/bin/sh\necho "$@" > asked'}.items():
        (box.dir / box.write(script, f"bin/{name}")).chmod(0o755)
    box.write(POLL)
    launch = f"srun {LEAVES} --term-grace 1 python task.py"
    job, job_id = lab.submit(box, f"PATH=$PWD/bin:$PATH\n{launch}", "-N2")
    assert lab.await_end(job_id) == "COMPLETED", output(box)
    assert (box.dir / "asked").read_text() == f"requeue {job_id}\n"
    assert "node-lost" not in output(box) and output(box).count("job KILLED") == 1
    job.finish()


def await_word(box, words):
    until(lambda: words in box.read("output"), f"the log to say {words!r}")


@pytest.mark.parametrize(
    ("flags", "loss", "state"),
    [
        ("--requeue 1", "crash", "PENDING"),
        pytest.param("--requeue 1", "partition", "PENDING", marks=pytest.mark.repeat),
        ("", "crash", "CANCELLED"),
    ],
)
def test_a_lost_batch_host_leaves_no_idle_allocation(box, labs, flags, loss, state):
    lab = labs(conf="SlurmdTimeout=10")
    line = f"exec rankguard --each --max-restarts 3 --peer-timeout 4 {flags} srun -N2 python"
    script = f"{line} {box.write('mark(os.uname().nodename), hang()')}"
    job, job_id = lab.submit(box, script, "-N3", "--no-kill", "--open-mode=append")
    box.marked("node1"), box.marked("node2"), lab.do(loss, "node1")
    assert lab.await_end(job_id) == state, output(box)
    assert "job FAILED with exit code 122" in output(box) and "node1 is down" in output(box)
    lab.do("crash", "node1"), job.finish(linger=30)


def test_an_allocation_that_another_step_uses_is_not_released(box, labs):
    lab = labs(conf="SlurmdTimeout=10")
    box.write("mark(os.uname().nodename), hang()")
    script = (
        "srun -N1 -n1 -w node3 python task.py &\nrankguard --each srun -N2 -x node3 python task.py"
    )
    _, job_id = lab.submit(box, script, "-N3", "--no-kill")
    [box.marked(node) for node in lab.nodes], lab.do("crash", "node1")
    await_word(box, "the allocation stays")
    assert lab.field(job_id, "JobState") == "RUNNING"


@pytest.mark.parametrize(("fault", "state"), [("node", "PENDING"), ("program", "FAILED")])
def test_with_no_spare_left_only_a_lost_node_is_requeued(box, labs, fault, state):
    lab = labs(conf="SlurmdTimeout=10")
    source = "mark(os.uname().nodename), await_file('fail'), sys.exit(3)"
    line = "exec rankguard --each --max-restarts 1 --peer-timeout 4 --requeue 1 srun python"
    _, job_id = lab.submit(
        box, f"{line} {box.write(source)}", "-N2", "--no-kill", "--open-mode=append"
    )
    box.marked("node1"), box.marked("node2")
    if fault == "node":
        lab.do("partition", "node2"), await_word(box, "will not run on node2 again")
        lab.do("heal", "node2")  # or the job is COMPLETING until Slurm gives up on that node
    else:
        (box.dir / "fail").touch()
    assert lab.await_end(job_id) == state, output(box)


def test_a_notice_between_two_attempts_requeues(box, lab):
    line = "exec rankguard --each --max-restarts 1 --restart-delay 1h --requeue 1 srun false"
    job, job_id = lab.submit(box, line)
    await_word(box, "--restart-delay"), lab.do("run", "scancel", "-b", "-s", "USR1", job_id)
    assert lab.await_end(job_id) == "PENDING", output(box)
    job.finish(linger=15)


def test_a_program_that_saves_and_exits_1_on_a_notice_can_be_requeued(box, lab):
    program = "trap 'exit 1' TERM; while :; do sleep 0.1; done"
    flags = "--exit-after 2s --notice-signal TERM --ok-after-notice 1 --requeue 1"
    job, job_id = lab.submit(box, f'exec rankguard --each {flags} srun sh -c "{program}"', "-N2")
    assert lab.await_end(job_id) == "PENDING", output(box)
    assert (job.record["exit_code"], job.record["cause"]["kind"]) == (0, "notice")
    job.finish(linger=15)


def test_the_summary_names_the_time_limit(box, lab):
    job, job_id = lab.submit(box, "exec rankguard --each srun sleep 1000", "--time=1")
    assert lab.await_end(job_id) == "TIMEOUT"
    await_word(box, "received SIGTERM: the job had reached Slurm's time limit")
    job.finish(linger=15)


def test_a_requeued_job_moves_aside_the_checkpoint_that_its_last_run_tore(box, lab):
    (box.dir / "saves").mkdir(), (box.dir / "saves/older.pt").touch()
    os.utime(box.dir / "saves/older.pt", (1, 1))
    program = (
        "ls saves >>seen; touch saves/torn.pt; test -z $SLURM_RESTART_COUNT || exit 0; sleep 999"
    )
    line = f"exec rankguard --each --checkpoint-dir saves srun sh -c '{program}'"
    job, job_id = lab.submit(box, line, "--requeue")
    until(lambda: box.has("saves/torn.pt")), lab.do("run", "scontrol", "requeue", job_id)
    assert lab.await_end(job_id) == "PENDING"
    time.sleep(2)  # a node refuses a job in the second in which it revoked its credential
    lab.do("run", "scontrol", "update", f"JobId={job_id}", "StartTime=now")
    until(lambda: lab.field(job_id, "JobState") == "COMPLETED", "the second run")
    assert box.read("seen").split() == ["older.pt", "older.pt"]
    job.finish(linger=15)
