"""A few integers that a process shares with its supervisor, so that hot calls make no system call.

Each slot has one writer. The supervisor writes GATE and STOP_AT, and the process the rest.
"""

from __future__ import annotations

import mmap
import os

BEATS = 0  # calls of heartbeat(), and increases of the step
STEP = 1  # the highest step passed to should_stop()
WORK = 2  # batches that a server has finished
MOVED = 3  # pieces of large values that it has moved; a sign of life, but not yet of work
BUSY = 4  # 1 while the leader runs a batch
WHEN = 5  # the monotonic time, in nanoseconds, of the latest beat or work
GATE = 6  # one of the three values below
STOP_AT = 7  # the agreed step, once the gate is DECIDED
QUEUED = 8  # up for each batch that the task submits, and down for each that the leader takes

OPEN, FROZEN, DECIDED = 0, 1, 2
NO_STEP = -(2**63)
SIZE = 9 * 8


def view(fd: int) -> memoryview:
    """Map a board; with -1, make one that no supervisor sees."""
    if fd >= 0:  # the other side may be of a release with fewer slots
        os.posix_fallocate(fd, 0, SIZE)
    return memoryview(mmap.mmap(fd, SIZE)).cast("q")
