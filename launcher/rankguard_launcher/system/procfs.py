"""Processes, as /proc shows them. A pid is always paired with its start time, as pids recur."""

import contextlib
import os
import signal
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "csh", "tcsh", "fish", "busybox")
# By the pid of each thin parent, the socket on which it reads its descendants' files for us.
ANCESTORS: dict[int, socket.socket] = {}
_PF_EXITING = 0x4
_ANCESTOR_WAIT = 0.5
_UNKNOWN_START = -1


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    flags: int
    started: int

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.name})"

    @property
    def key(self) -> tuple[int, int]:
        return self.pid, self.started

    @property
    def exiting(self) -> bool:
        """Any signal that is fatal leaves each thread with a KILL of its own, in SigPnd."""
        is_killed = any(self.has(mask, signal.SIGKILL) for mask in ("ShdPnd", "SigPnd"))
        return bool(self.flags & _PF_EXITING) or is_killed

    def refreshed(self) -> "Process | None":
        now = find(self.pid) or find_child(self.parent, self.pid)
        return now if now and now.started in (self.started, _UNKNOWN_START) else None

    def is_alive(self) -> bool:
        now = self.refreshed()
        return bool(now and now.state != "Z")

    def status_at_exit(self) -> int:
        """Of one that is exiting: its exit status, or minus its signal. 0 if that is not known."""
        field = read(self.pid, "stat").rpartition(")")[2].split()[49:50]
        status = sum(map(int, field))
        return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def seconds(self) -> float:
        """Of processor time."""
        ticks = read(self.pid, "stat").rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def written(self) -> int:
        """The bytes that it has passed to write and its kin."""
        return self._io("wchar:")

    def writes(self) -> int:
        """The number of those calls."""
        return self._io("syscw:")

    def moved(self) -> int:
        """The bytes that it has read or written."""
        return self._io("rchar:") + self.written()

    def files(self) -> dict[int, str]:
        """What each of its descriptors is, such as a path or `pipe:[4711]`."""
        return {int(fd): link(self.pid, f"fd/{fd}") for fd in entries(self.pid, "fd")}

    def is_shell(self) -> bool:
        # A script started by its own path bears its own name.
        program = read(self.pid, "cmdline").partition("\0")[0].rpartition("/")[2]
        return self.name in SHELLS or program in SHELLS

    def starved(self) -> float:
        """The seconds that its main thread has been ready to run, with no processor."""
        return sum(map(int, read(self.pid, "schedstat").split()[1:2])) / 1e9

    def _io(self, field: str) -> int:
        return int(read(self.pid, "io").partition(field)[2].partition("\n")[0] or 0)

    def has(self, mask: str, signum: int) -> bool:
        """Look in a signal mask: SigCgt for those that it handles, SigIgn, ShdPnd."""
        rest = read(self.pid, "status").partition(f"\n{mask}:")[2]
        return bool(rest and int(rest.split(None, 1)[0], 16) >> (signum - 1) & 1)

    def send(self, *signums: int) -> None:
        try:
            pidfd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):  # gone, an old kernel, or a container's filter
            pidfd = None
        with contextlib.suppress(OSError):
            for signum in signums if self.refreshed() else ():
                if pidfd is None:
                    os.kill(self.pid, signum)
                else:
                    signal.pidfd_send_signal(pidfd, signum)
        if pidfd is not None:
            os.close(pidfd)


def read(pid: int, name: str) -> str:
    """A file of a process; empty if the process is gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def memory(pid: int) -> BinaryIO:
    """Raises OSError."""
    try:
        return open(f"/proc/{pid}/mem", "rb", buffering=0)
    except PermissionError:
        return _ask_ancestor(pid, "mem")[1]


def system_call(pid: int) -> str:
    """The number and the arguments of the one that it is in. Raises OSError."""
    try:
        with open(f"/proc/{pid}/syscall") as file:
            return file.read()
    except PermissionError:
        contents, same_file = _ask_ancestor(pid, "syscall")
        same_file.close()
        return contents.decode()


def _ask_ancestor(pid: int, name: str) -> tuple[bytes, BinaryIO]:
    """Where Yama's ptrace_scope is 1, only an ancestor may look into a process."""
    for ancestor in ANCESTORS.keys() & ancestors(pid):
        ours, theirs = socket.socketpair()
        with contextlib.suppress(OSError, IndexError), ours:
            with theirs:
                socket.send_fds(ANCESTORS[ancestor], [f"{pid}/{name}".encode()], [theirs.fileno()])
            ours.settimeout(_ANCESTOR_WAIT)
            contents, fds, _, _ = socket.recv_fds(ours, 4096, 1)
            return contents, open(fds[0], "rb", buffering=0)
    raise PermissionError(f"we may not read /proc/{pid}/{name}")


def ancestors(pid: int) -> Iterator[int]:
    while (process := find(pid)) and (pid := process.parent):
        yield pid


def everyone() -> Iterator[Process]:
    return filter(None, map(find, map(int, filter(str.isdigit, os.listdir("/proc")))))


def entries(pid: int, folder: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/{folder}")
    except OSError:
        return []


def link(pid: int, name: str) -> str:
    """Where one of a process's links leads; empty if the process is gone."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def environ_of(pid: int) -> dict[str, str]:
    """As it was when the process began."""
    return dict(entry.partition("=")[::2] for entry in read(pid, "environ").split("\0") if entry)


def find(pid: int) -> Process | None:
    head, _, tail = read(pid, "stat").rpartition(")")
    if not head:
        return None
    fields = tail.split()
    numbers = (int(fields[index]) for index in (1, 2, 6, 19))
    # The main thread may be a zombie while other threads still hold memory and devices.
    state = "S" if fields[0] == "Z" and int(fields[17]) > 1 else fields[0]
    return Process(pid, head.partition("(")[2], state, *numbers)


def find_child(parent: int, pid: int) -> Process | None:
    """Also one that /proc hides from us."""
    return next((child for child in _listed_children(parent) if child.pid == pid), None)


def _hidden(parent: int, pid: int) -> Process | None:
    """Where /proc is mounted with hidepid, a process that is not dumpable has no entry."""
    try:
        return Process(pid, "hidden", "S", parent, os.getpgid(pid), 0, _UNKNOWN_START)
    except OSError:
        return None


def is_python(pid: int) -> bool:
    """Going by the names of its program and libraries, so that no file system is touched."""
    program = os.path.basename(link(pid, "exe")) or read(pid, "comm")
    return program.startswith(("python", "pypy")) or "/libpython" in read(pid, "maps")


def children_finder() -> Callable[[int], list[Process]]:
    if os.path.exists("/proc/thread-self/children"):
        return _listed_children
    by_parent = defaultdict(list)  # a kernel built without those files
    for process in everyone():
        by_parent[process.parent].append(process)
    return by_parent.__getitem__


def _listed_children(pid: int) -> list[Process]:
    listed = " ".join(read(pid, f"task/{tid}/children") for tid in entries(pid, "task")).split()
    children = (find(child) or _hidden(pid, child) for child in map(int, listed))
    return [child for child in children if child and child.parent == pid]


def with_descendants(roots: Iterable[Process]) -> list[Process]:
    """Parents come before their children."""
    children, found = children_finder(), list(roots)
    for process in found:
        found += children(process.pid)
    return found


def own_children() -> list[Process]:
    return children_finder()(os.getpid())
