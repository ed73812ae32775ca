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

from rankguard_launcher.system import procfs
from rankguard_launcher.system.procfs import Process

SETTLE = 5.0  # a leftover gets this long to end by itself, and as long after each sign of work
BYTES, _SECONDS = 1 << 18, 0.5  # such a sign; a monitor that logs now and then gives none
_CLEANERS = (
    "multiprocessing.resource_tracker",
    "externals.loky.backend.resource_tracker",
    "_rankguard_torch.py",  # serves PyTorch's store, which exit handlers may need
)
# nanosleep, clock_nanosleep and pselect6, and which argument of each points to its time.
_SLEEPS = {"x86_64": {35: 0, 230: 2, 270: 4}, "aarch64": {101: 0, 115: 2, 72: 4}}


def is_cleaner(process: Process) -> bool:
    """Whether it cleans up for the others, and ends by itself once they have."""
    line = procfs.read(process.pid, "cmdline")
    return process.name.startswith("torch_shm_manag") or any(name in line for name in _CLEANERS)


def reads_a_pipe(process: Process) -> bool:
    """As a filter does. The rank's own input is no such pipe, and its program is no filter."""
    source = procfs.link(process.pid, "fd/0")
    with contextlib.suppress(OSError):
        is_pipe = stat.S_ISFIFO(os.stat(f"/proc/{process.pid}/fd/0").st_mode)
        if is_pipe and source != procfs.link(os.getpid(), "fd/0"):
            maps = procfs.read(process.pid, "maps")
            return "/libmpi" not in maps and "/libtorch" not in maps
    return False


def filters_among(processes: list[Process]) -> set[tuple[int, int]]:
    """Those that another of them writes to. A here-document is a pipe too, but has no writer."""
    readers = list(filter(reads_a_pipe, processes))
    written = {
        name
        for process in (processes if readers else ())
        for fd, name in process.files().items()
        if fd and _is_for_writing(process, fd)
    }
    return {reader.key for reader in readers if procfs.link(reader.pid, "fd/0") in written}


def _is_for_writing(process: Process, fd: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.lstat(f"/proc/{process.pid}/fd/{fd}").st_mode & stat.S_IWUSR)
    return False


class Leftovers:
    """The processes that stay when a command has ended, in a job that has failed or is served."""

    _may_be_blocked = False  # or one that is blocked has nothing to do

    def __init__(self, now: float, deadline: float, may_compute: bool) -> None:
        """What a failed command leaves is as likely to spin, waiting for it, as to compute."""
        self._settled_at, self._deadline, self._may_compute = now + SETTLE, deadline, may_compute
        self._counts: dict[int, tuple[int, float]] = {}  # bytes and seconds, at its latest sign
        self._spared_until: dict[int, float] = {}

    def is_at_work(self, process: Process, now: float) -> bool:
        counts = written, seconds = process.written(), process.seconds() * self._may_compute
        before = self._counts.setdefault(process.pid, counts)
        if written >= before[0] + BYTES or seconds >= before[1] + _SECONDS:
            self._counts[process.pid], self._spared_until[process.pid] = counts, now + SETTLE
        until = self._spared_until.get(process.pid, self._settled_at)
        if process.state == "T" or now >= min(until, self._deadline):
            return False
        if (length := nap(process)) is not None:
            return now + length < until + 1
        return process.pid in self._spared_until or self._may_be_blocked or _is_running(process)


class Followers(Leftovers):
    """Filters and cleaners, once the others are gone."""

    _may_be_blocked = True

    def __init__(self, now: float, deadline: float) -> None:
        super().__init__(now, deadline, may_compute=True)

    def is_at_work(self, process: Process, now: float) -> bool:
        if process.state != "T" and _has_unread_input(process):
            self._settled_at = now + SETTLE
            return now + (nap(process) or 0) < self._deadline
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


def nap(process: Process) -> float | None:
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
