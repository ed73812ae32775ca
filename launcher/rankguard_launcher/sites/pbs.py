"""PBS Professional, OpenPBS and Torque, as schedulers."""

import math
import os
import re

from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime

NAME = "PBS"


def job_id() -> str | None:
    return os.environ.get("PBS_JOBID")


async def time_left(runtime: Runtime, job: str) -> float | str:
    found = await short_command.find(runtime, ["qstat", "-f", job], r"^ *job_state = (\w)")
    if isinstance(found, str):
        return found
    if found[1] != "R":
        return f"PBS job {job} is not running"
    # The time used is missing until the host's first report.
    used = _walltime(found.string, "resources_used") or 0
    return (_walltime(found.string, "Resource_List") or math.inf) - used


def _walltime(listing: str, kind: str) -> int | None:
    clock = re.search(rf"^ *{kind}\.walltime = ([0-9]+):([0-9]+):([0-9]+)", listing, re.M)
    return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]) if clock else None
