"""Which of a rank's processes have work on its way out, and so are not to be ended yet.

Every guess here can only delay an ending, and never past the shutdown deadline.
"""

import array
import contextlib
import fcntl
import os
import stat
import struct
import termios
import time
from collections.abc import Collection
from math import inf

from rankguard_launcher.system import procfs
from rankguard_launcher.system.procfs import Process

SETTLE = 5.0  # a leftover that shows no sign of work gets this long to end by itself
_WRITING = 1 << 16  # bytes a second; a monitor that logs a line now and then is not at work
_CLEANERS = ("multiprocessing.resource_tracker", "externals.loky.backend.resource_tracker")
# nanosleep, clock_nanosleep and pselect6, and which argument of each points to its time.
_SLEEPS = {"x86_64": {35: 0, 230: 2, 270: 4}, "aarch64": {101: 0, 115: 2, 72: 4}}


def is_follower(process: Process, job_input: Collection[int]) -> bool:
    """Whether it ends by itself once the others have: a filter, or one that cleans up for them."""
    line = procfs.read(process.pid, "cmdline")
    if process.name.startswith("torch_shm_manag") or any(name in line for name in _CLEANERS):
        return True
    with contextlib.suppress(OSError):
        source = os.stat(f"/proc/{process.pid}/fd/0")
        if stat.S_ISFIFO(source.st_mode) and source.st_ino not in job_input:
            maps = procfs.read(process.pid, "maps")
            return "/libmpi" not in maps and "/libtorch" not in maps  # the program itself
    return False


class Leftovers:
    """The processes that stay when a command has ended."""

    def __init__(self, now: float, deadline: float) -> None:
        self._settled_at, self._deadline = min(now + SETTLE, deadline), deadline
        self._written: dict[int, int] = {}
        self._wrote_at: dict[int, float] = {}  # when each last wrote in earnest

    def is_at_work(self, process: Process, follows: bool, now: float) -> bool:
        written = process.written()
        if written >= self._written.setdefault(process.pid, written) + _WRITING:
            self._written[process.pid], self._wrote_at[process.pid] = written, now
        is_writing = now < self._wrote_at.get(process.pid, -inf) + 1
        if process.state in "TZ" or now >= self._deadline:
            return False
        nap = _nap(process)
        if follows and _has_unread_input(process):
            return now + (nap or 0) < self._deadline
        if now >= self._settled_at:
            return is_writing
        if nap is not None:
            return now + nap < self._settled_at + 1
        return follows or is_writing or _is_running(process)


def _is_running(process: Process) -> bool:
    threads = (procfs.find(int(tid)) for tid in procfs.entries(process.pid, "task"))
    return any(thread and thread.state in "RD" for thread in threads)


def _has_unread_input(process: Process) -> bool:
    count = array.array("i", [0])
    with contextlib.suppress(OSError):
        fd = os.open(f"/proc/{process.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        with open(fd, "rb") as pipe:
            fcntl.ioctl(pipe, termios.FIONREAD, count)
    return count[0] > 0


def _nap(process: Process) -> float | None:
    """How long it has asked to sleep, if sleeping is what it does."""
    with contextlib.suppress(OSError, ValueError, KeyError, struct.error):
        number, *arguments = (int(word, 0) for word in procfs.read(process.pid, "syscall").split())
        position = _SLEEPS[os.uname().machine][number]
        if position == 4 and arguments[0]:  # it waits for descriptors
            return None
        with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
            seconds, nanoseconds = struct.unpack(
                "qq", os.pread(memory.fileno(), 16, arguments[position])
            )
        is_instant = position == 2 and arguments[1] & 1  # TIMER_ABSTIME
        start = time.clock_gettime(arguments[0]) if is_instant else 0
        return float(seconds + nanoseconds / 1e9 - start)
    return None
