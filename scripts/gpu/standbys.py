"""Finding the standbys of a --warm job from outside."""

import contextlib
import time

import psutil

from gpu import processes
from gpu.job import plan
from gpu.jobs import TRAIN

_STILL_FOR = 1.5  # longer than a standby pauses while it loads


def await_loaded(job, rank_pids):
    """Returns their pids, once there is one for each rank and all have finished their imports."""

    def settled():
        before = _sleeping(rank_pids)
        time.sleep(_STILL_FOR)
        return len(before) == plan.RANKS and before == _sleeping(rank_pids) and set(before)

    return job.until(settled, "every rank had a standby that had finished its imports")


def _sleeping(rank_pids):
    """The processor time of each process that has the ranks' command, is no rank, and sleeps."""
    found = {}
    for process in processes.alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            is_standby = process.cmdline()[1:2] == [TRAIN] and process.pid not in rank_pids
            if is_standby and process.status() == psutil.STATUS_SLEEPING:
                found[process.pid] = process.cpu_times()[:2]
    return found
