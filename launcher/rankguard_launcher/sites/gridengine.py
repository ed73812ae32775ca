"""Grid Engine, as a scheduler. A time limit is the job's own or its queue's, and hard or soft."""

import math
import os
import re
import socket
import time

from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime

NAME = "Grid Engine"
_SPOOL = "SGE_JOB_SPOOL_DIR"


def job_id() -> str | None:
    """An array's task is ID.TASK. JOB_ID alone could be anybody's."""
    job, task = os.environ.get("JOB_ID"), os.environ.get("SGE_TASK_ID", "")
    if not job or _SPOOL not in os.environ:
        return None
    return f"{job}.{task}" if task.isdecimal() else job


async def time_left(runtime: Runtime, job: str) -> float | str:
    queue = f"{os.environ.get('QUEUE')}@{socket.gethostname()}"
    found = []
    for argv, pattern in (
        # This file is written as the job starts, and goes when it ends. It may be on a file server.
        (["stat", "-c", "%Y", f"{os.environ[_SPOOL]}/config"], r"^[0-9]+$"),
        (["qstat", "-j", job.partition(".")[0]], r"^job_number:"),
        (["qconf", "-sq", queue], r"^qname "),
    ):
        if isinstance(answer := await short_command.find(runtime, argv, pattern), str):
            return answer
        found.append(answer)
    started, of_job, of_queue = found
    requests = ",".join(re.findall(r"^hard.resource_list: *(.*)", of_job.string, re.M))
    limits = re.findall(r"\b[hs]_rt[= ]+([0-9:]+)", f"{requests}\n{of_queue.string}")  # or INFINITY
    return int(started[0]) + min(map(_seconds, limits), default=math.inf) - time.time()


def _seconds(clock: str) -> float:
    """Seconds, or H:M:S, where a part may be empty."""
    parts = zip(reversed(clock.split(":")), (1, 60, 3600), strict=False)
    return sum(int(count or 0) * worth for count, worth in parts)
