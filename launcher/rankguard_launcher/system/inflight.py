"""What /proc shows of whether a process still has work to do. rules/ending/ judges it."""

import array
import contextlib
import fcntl
import os
import signal
import stat
import struct
import termios
import time

from rankguard_launcher.system import procfs
from rankguard_launcher.system.procfs import Process

_CLEANERS = (
    "multiprocessing.resource_tracker",
    "externals.loky.backend.resource_tracker",
    "_rankguard_torch.py",  # serves PyTorch's store, which exit handlers may need
)
# nanosleep, clock_nanosleep and pselect6, and which argument of each points to its time.
_SLEEPS = {"x86_64": {35: 0, 230: 2, 270: 4}, "aarch64": {101: 0, 115: 2, 72: 4}}
_ESTABLISHED = "01"


class Inspected(Process):
    """rules/ending/process.py says what each method means."""

    def is_cleaner(self) -> bool:
        command = procfs.read(self.pid, "cmdline")
        return self.name.startswith("torch_shm_manag") or any(n in command for n in _CLEANERS)

    def survives_term(self) -> bool:
        return any(self.has(mask, signal.SIGTERM) for mask in ("SigCgt", "SigIgn"))

    def input_pipe(self) -> str:
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.stat(f"/proc/{self.pid}/fd/0").st_mode):
                maps = procfs.read(self.pid, "maps")
                is_the_program = "/libmpi" in maps or "/libtorch" in maps
                return "" if is_the_program else procfs.link(self.pid, "fd/0")
        return ""

    def outputs(self) -> set[str]:
        found = set()
        for fd, name in self.files().items():
            with contextlib.suppress(OSError):
                if fd and os.lstat(f"/proc/{self.pid}/fd/{fd}").st_mode & stat.S_IWUSR:
                    found.add(name)
        return found

    def positions(self) -> set[tuple[str, int]]:
        files, found = self.files(), set()
        for fd, path in files.items():
            is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
            if path.startswith("/") and not is_device and path not in (files.get(1), files.get(2)):
                fields = procfs.read(self.pid, f"fdinfo/{fd}").split()  # pos: 5 flags: 0100001
                if fields and int(fields[1]) and int(fields[3], 8) & 3:
                    found.add((path, int(fields[1])))
        return found

    def is_running(self) -> bool:
        threads = (procfs.find(int(tid)) for tid in procfs.entries(self.pid, "task"))
        return any(thread and thread.state in "RD" for thread in threads)

    def has_unread_input(self) -> bool:
        count = array.array("i", [0])
        with contextlib.suppress(OSError):
            fd = os.open(f"/proc/{self.pid}/fd/0", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            with open(fd, "rb") as pipe:
                fcntl.ioctl(pipe, termios.FIONREAD, count)
        return count[0] > 0

    def has_connection(self) -> bool:
        if not (sockets := {name for name in self.files().values() if name.startswith("socket:")}):
            return False
        tables = (procfs.read(self.pid, f"net/{name}") for name in ("tcp", "tcp6"))
        rows = (line.split() for table in tables for line in table.splitlines()[1:])
        return any(row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in sockets for row in rows)

    def nap(self) -> float | None:
        with contextlib.suppress(OSError, ValueError, KeyError, struct.error):
            number, *arguments = (int(word, 0) for word in procfs.system_call(self.pid).split())
            position = _SLEEPS[os.uname().machine][number]
            if position == 4 and arguments[0]:  # it waits for descriptors
                return None
            with procfs.memory(self.pid) as memory:
                seconds, nanoseconds = struct.unpack(
                    "qq", os.pread(memory.fileno(), 16, arguments[position])
                )
            is_instant = position == 2 and arguments[1] & 1  # TIMER_ABSTIME
            start = time.clock_gettime(arguments[0]) if is_instant else 0
            return float(seconds + nanoseconds / 1e9 - start)
        return None


def inspect(processes: list[Process]) -> list[Inspected]:
    return [Inspected(*process) for process in processes]
