"""IBM Spectrum LSF, as a scheduler."""

import math
import os

from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime

NAME = "LSF"


def job_id() -> str | None:
    """An array's elements share one id, and are named ID[INDEX]."""
    job, index = os.environ.get("LSB_JOBID"), os.environ.get("LSB_JOBINDEX") or "0"
    return f"{job}[{index}]" if job and index != "0" else job


async def time_left(runtime: Runtime, job: str) -> float | str:
    """As in `RUN 1:59 L`: hours, minutes, and L if they are to a limit and not an estimate."""
    argv = ["bjobs", "-noheader", "-o", "stat time_left", job]
    found = await short_command.find(runtime, argv, r"^([A-Z]+) +(?:-|(\d+):(\d+) +([A-Z]))")
    if isinstance(found, str):
        return found
    state, hours, minutes, kind = found.groups()
    if state != "RUN":
        return f"LSF job {job} is not running"
    if kind == "L":
        return int(hours) * 3600 + int(minutes) * 60
    return "LSF gives only the job's estimated run time" if kind else math.inf
