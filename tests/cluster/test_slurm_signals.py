"""Under Slurm a rank gets the signals that it would have had, and a paused job is not lost."""

import time

import pytest

from harness import AS_TYPED, PROGRAMS, until

LINES = {"inside": "srun rankguard {}", "front": "rankguard {} srun"}


def submit(box, lab, form, *flags):
    line = f"{LINES[form].format(' '.join(flags))} python {PROGRAMS / 'probe.py'} TERM < /dev/null"
    job, job_id = lab.submit(box, f"trap : TERM\n{line}", "-N2", "-n2", env=AS_TYPED)
    box.marked("report0"), box.marked("report1")
    return job, job_id


@pytest.mark.parametrize("proctrack", ["pgid", "linuxproc"])
@pytest.mark.parametrize("form", LINES)
@pytest.mark.parametrize("ending", ["scancel {}", "scancel -s TERM {}"])
def test_we_add_no_term_to_those_that_slurm_delivers(box, labs, proctrack, form, ending):
    lab = labs(proctrack, nodes=2)
    job, job_id = submit(box, lab, form)
    lab.do("run", *ending.format(job_id).split())
    until(lambda: box.has("signals0") and box.has("signals1"), "the signals")
    time.sleep(3)
    (box.dir / "go").touch()
    lab.await_end(job_id), job.finish(linger=30)
    for rank in 0, 1:
        senders = box.read(f"signals{rank}").split()[1::2]
        # On a cancellation Slurm itself may send two. GROMACS gives its save up at the third.
        assert len(set(senders)) == 1 and len(senders) <= (1 if "-s" in ending else 2), senders


@pytest.mark.parametrize("form", LINES)
def test_a_step_that_is_stopped_for_longer_than_the_peer_timeout_goes_on(box, labs, form):
    lab = labs("linuxproc", nodes=2)
    job, job_id = submit(box, lab, form, "--peer-timeout", "3")
    lab.do("run", "scancel", "-s", "STOP", f"{job_id}.0")
    time.sleep(7)
    lab.do("run", "scancel", "-s", "CONT", f"{job_id}.0")
    time.sleep(2)
    (box.dir / "go").touch()
    assert lab.await_end(job_id) == "COMPLETED", box.read("output")
    job.finish(linger=30)
