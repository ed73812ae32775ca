"""Asking Slurm about the job: how long it has left, and whether it should run again.

SLURM_JOB_ID does not always name this job alone. An array's last task has the whole array's id, and
a heterogeneous job's id lists every component. Nor can SLURM_ARRAY_* be trusted, since a job that
an array's task submits inherits them. So we act only on the line of squeue that has our own id.
"""

import math
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime

_TIMEOUT = 30.0
_COLUMNS = ("JobID", "JobArrayID", "BatchFlag", "State", "Reason", "PreemptTime", "TimeLeft")


class _Line(NamedTuple):
    id: str
    name: str  # 12, an array's task 12_3, or a heterogeneous job's component 12+1
    is_batch: str
    state: str
    reason: str
    preempted_at: str
    time_left: str


def array_task() -> str | None:
    """As ARRAY_TASK. It may be the name of the task that submitted this job."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else None


def time_left(runtime: Runtime, job: str | None, done: Callable[[float | str], object]) -> None:
    """Call back with the seconds to the job's time limit, or with why they are unknown."""

    def answered(line: _Line | str) -> None:
        if isinstance(line, str):
            done(line)
        elif clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", line.time_left):
            worth = zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
            done(sum(int(count or 0) * seconds for count, seconds in worth))
        else:
            done(math.inf if line.time_left == "UNLIMITED" else line.time_left)

    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if not job:
        done("this is not a Slurm job")
    elif end.isdigit() and job == os.environ.get("SLURM_JOB_ID"):
        done(int(end) - time.time())
    else:
        _look_up(runtime, job, answered)


def requeue(
    runtime: Runtime, most: int, left_early: bool, await_others: Callable[[], bool]
) -> None:
    """Requeue a job that left early or that Slurm itself ended, but not one that was cancelled.

    A requeue ends every step of the job, so `await_others` comes first. It says whether it waited.
    """
    job, count = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT", "")
    done = int(count) if count.isdecimal() else 0
    if not job:
        runtime.say("cannot requeue: this is not a Slurm batch job")
        return
    if done >= most:
        runtime.say(f"not requeued: that has been done {done} times (--requeue {most})")
        return
    name = _name_if_due(runtime, job, left_early)
    if name and left_early and await_others():
        name = _name_if_due(runtime, job, left_early)  # it may have been cancelled meanwhile
    if name:
        runtime.say(f"requeueing Slurm job {name}: {done + 1} of {most}")
        runtime.stderr.finish(0.5)
        answer = short_command.run(runtime, ["scontrol", "requeue", name], _environ(), _TIMEOUT)
        if answer[0] != 0:
            runtime.say(f"cannot requeue Slurm job {name}: {_why(answer)}")


def _name_if_due(runtime: Runtime, job: str, left_early: bool) -> str | None:
    lines: list[_Line | str] = []
    _look_up(runtime, job, lines.append)
    runtime.loop.run_until(lambda: lines)
    line = lines[0]
    if isinstance(line, str):
        runtime.say(f"cannot requeue Slurm job {job}, which needs squeue and scontrol: {line}")
        return None
    unfinished = left_early or line.preempted_at[:1].isdigit()
    if not (line.reason == "TimeLimit" or (line.state == "RUNNING" and unfinished)):
        return None
    if line.is_batch == "0":
        runtime.say("cannot requeue: this is not a Slurm batch job")
        return None
    return line.name.partition("+")[0]  # a heterogeneous job is requeued whole or not at all


def _look_up(runtime: Runtime, job: str, done: Callable[[_Line | str], object]) -> None:
    """Call back with the job's own line, or with why there is none."""

    def answered(answer: short_command.Answer) -> None:
        for text in answer[1].split("\n"):
            cells = [cell.strip() for cell in text.split("|")[:-1]]
            if len(cells) == len(_COLUMNS) and cells[0] == job:
                done(_Line(*cells))
                return
        done(_why(answer) if answer[0] != 0 else "squeue does not list it")

    task = array_task()
    name = task if task and task.startswith(f"{job}_") else job
    columns = ",".join(f"{column}:40|" for column in _COLUMNS)
    argv = ["squeue", "-h", "-t", "all", "-j", name, "-O", columns]
    short_command.start(runtime, argv, _environ(), _TIMEOUT, answered)


def _environ() -> dict[str, str]:
    """Without the user's own filters and formats, which could hide the job or garble its line."""
    tastes = ("SQUEUE_", "SLURM_TIME_FORMAT")
    return {name: value for name, value in os.environ.items() if not name.startswith(tastes)}


def _why(answer: short_command.Answer) -> str:
    status, output = answer
    return "Slurm did not answer" if status is None else output.rpartition("\n")[2]
