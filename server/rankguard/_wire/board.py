"""A few integers that a process shares with its supervisor, so that hot calls make no system call.

Each slot has one writer: the supervisor for GATE, STOP_AT and INTERRUPT, and else the process.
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
RUNNING = 9  # the code of the batch whose function a server is in, or 0
INTERRUPT = 10  # the code of a client's batch: that and its earlier ones are to stop

OPEN, FROZEN, DECIDED = 0, 1, 2
NO_STEP = -(2**63)
SIZE = 11 * 8
INTERRUPTING = 61  # a real-time signal, with which the supervisor has the server look
_NUMBERS = 1 << 40


def view(fd: int) -> memoryview:
    """Map a board; with -1, make one that no supervisor sees."""
    if fd >= 0:  # the other side may be of a release with fewer slots
        os.posix_fallocate(fd, 0, SIZE)
    return memoryview(mmap.mmap(fd, SIZE)).cast("q")


def code(client: int, number: int) -> int:
    return client * _NUMBERS + number


def interrupted(board: memoryview) -> int:
    """The number of the running batch if that is to stop, or 0."""
    running, last = board[RUNNING], board[INTERRUPT]
    return running % _NUMBERS if last - last % _NUMBERS < running <= last else 0
