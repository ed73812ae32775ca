"""--requeue, --exit-margin and the subcommands touch only their own Slurm job."""

import shutil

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
