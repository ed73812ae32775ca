"""Asking Slurm about the job: how long it has left, and whether it should run again."""

import math
import os
import re
import time
from collections.abc import Callable

from rankguard_launcher.system import errand
from rankguard_launcher.system.runtime import Runtime

_TIMEOUT = 10.0


def time_left(runtime: Runtime, job: str | None, done: Callable[[float | str], object]) -> None:
    """Call back with the seconds to the job's time limit, or with why they are unknown."""

    def answered(answer: errand.Answer) -> None:
        status, output = answer
        if clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", output):
            worth = zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
            done(sum(int(count or 0) * seconds for count, seconds in worth))
        elif output == "UNLIMITED":
            done(math.inf)
        else:
            done("squeue did not answer" if status is None else output.rpartition("\n")[2])

    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if not job:
        done("this is not a Slurm job")
    elif end.isdigit() and job == os.environ.get("SLURM_JOB_ID"):
        done(int(end) - time.time())
    else:
        errand.start(
            runtime, ["squeue", "-h", "-j", job, "-o", "%L"], os.environ, _TIMEOUT, answered
        )


def requeue(runtime: Runtime, most: int, left_early: bool) -> None:
    """Requeue a job that left early or that Slurm itself ended, but not one that was cancelled."""
    job = os.environ.get("SLURM_JOB_ID")
    done = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if not job:
        runtime.say("cannot requeue: this is not a Slurm batch job")
        return
    if done >= most:
        runtime.say(f"not requeued: that has been done {done} times (--requeue {most})")
        return
    argv = ["squeue", "-h", "-t", "all", "-j", job, "-O", "State:32,Reason:64,PreemptTime:32"]
    status, output = errand.run(runtime, argv, os.environ, _TIMEOUT)
    if status == 0 and len(fields := output.split()) >= 3:
        state, reason, preempted = fields[0], fields[1], fields[-1][:1].isdigit()
        if not (reason == "TimeLimit" or (state == "RUNNING" and (left_early or preempted))):
            return
        runtime.say(f"requeueing Slurm job {job}: {done + 1} of {most}")
        runtime.stderr.finish(0.5)
        status, output = errand.run(runtime, ["scontrol", "requeue", job], os.environ, _TIMEOUT)
    if status != 0:
        why = "Slurm did not answer" if status is None else output.rpartition("\n")[2]
        runtime.say(f"cannot requeue Slurm job {job}, which needs squeue and scontrol: {why}")
