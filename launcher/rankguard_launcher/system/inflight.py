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
from collections.abc import Callable

from rankguard_launcher.system import procfs
from rankguard_launcher.system.procfs import Process

_SETTLE = 5.0  # a leftover gets this long to end by itself, and as long after each sign of work
_BYTES, _SECONDS = 1 << 18, 0.5  # such a sign; a monitor that logs now and then gives none
_CLEANERS = (
    "multiprocessing.resource_tracker",
    "externals.loky.backend.resource_tracker",
    "_rankguard_torch.py",  # serves PyTorch's store, which exit handlers may need
)
# nanosleep, clock_nanosleep and pselect6, and which argument of each points to its time.
_SLEEPS = {"x86_64": {35: 0, 230: 2, 270: 4}, "aarch64": {101: 0, 115: 2, 72: 4}}


def is_follower(process: Process) -> bool:
    """Whether it ends by itself once the others have: a filter, or one that cleans up for them."""
    line = procfs.read(process.pid, "cmdline")
    if process.name.startswith("torch_shm_manag") or any(name in line for name in _CLEANERS):
        return True
    with contextlib.suppress(OSError):
        source = os.stat(f"/proc/{process.pid}/fd/0")
        if stat.S_ISFIFO(source.st_mode) and not os.path.samestat(source, os.fstat(0)):
            maps = procfs.read(process.pid, "maps")
            return "/libmpi" not in maps and "/libtorch" not in maps  # the program itself
    return False


class Leftovers:
    """The processes that stay when a command has ended."""

    def __init__(
        self,
        now: float,
        deadline: float,
        may_compute: bool = False,
        awaited: Callable[[Process], bool] = lambda _: False,
    ) -> None:
        """What a failed command leaves is as likely to spin, waiting for it, as to compute.

        One that is blocked has nothing to do, unless it is `awaited`.
        """
        self._settled_at, self._deadline = now + _SETTLE, deadline
        self._may_compute, self._awaited = may_compute, awaited
        self._counts: dict[int, tuple[int, float]] = {}  # bytes and seconds, at its latest sign
        self._spared_until: dict[int, float] = {}

    def is_at_work(self, process: Process, now: float) -> bool:
        counts = written, seconds = process.written(), process.seconds() * self._may_compute
        before = self._counts.setdefault(process.pid, counts)
        if written >= before[0] + _BYTES or seconds >= before[1] + _SECONDS:
            self._counts[process.pid], self._spared_until[process.pid] = counts, now + _SETTLE
        until = self._spared_until.get(process.pid, self._settled_at)
        if process.state == "T" or now >= until:
            return False
        if (nap := _nap(process)) is not None:
            return now + nap < until + 1
        return process.pid in self._spared_until or self._awaited(process) or _is_running(process)


class Followers(Leftovers):
    """Filters and cleaners, once the others are gone."""

    def __init__(self, now: float, deadline: float) -> None:
        super().__init__(now, deadline, may_compute=True, awaited=lambda _: True)

    def is_at_work(self, process: Process, now: float) -> bool:
        if process.state != "T" and _has_unread_input(process):
            self._settled_at = now + _SETTLE
            return now + (_nap(process) or 0) < self._deadline
        return super().is_at_work(process, now)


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
