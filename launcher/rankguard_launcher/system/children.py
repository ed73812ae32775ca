"""Starting processes and seeing them out. The only reaper; it signals only descendants."""

import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from rankguard_launcher.system import forks, procfs
from rankguard_launcher.system.procfs import Process

CLOSED = -1


class Children:
    def __init__(self) -> None:
        self.before_reaping: Callable[[], object] = lambda: None
        self.after_reaping: Callable[[], object] = lambda: None
        self.are_gone = True  # no descendant is left, but for those aside
        self.aside: set[int] = set()  # process groups that are no part of the attempt
        self.traps: dict[int, Callable[[int], object]] = {}  # threads that we trace, for one status
        self._waiting: dict[int, Callable[[int], object]] = {}
        self._tripwires: dict[int, tuple[int, int]] = {}  # by group
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._lift_file_limit()

    def spawn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_exit: Callable[[int], object],
        fds: Mapping[int, int],
        blocked: Iterable[int] = (),
        tripwire: bool = False,
    ) -> int:
        """Start a process in a new group, with each `fds[n]` as its descriptor n, or CLOSED.

        `on_exit` gets its exit status, or minus the signal that killed it. With a tripwire, the
        kernel kills the group if we die, even if our guard dies with us: we hold both ends of a
        pipe, the group owns them, and the end that closes first sends the other's signal, SIGKILL.
        """
        try:
            moves = [
                (os.POSIX_SPAWN_CLOSE, n) if ours == CLOSED else (os.POSIX_SPAWN_DUP2, ours, n)
                for n, ours in fds.items()
            ]
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            pid = os.posix_spawnp(
                argv[0],
                list(argv),
                environ,
                file_actions=moves,
                setpgroup=0,
                setsigmask=blocked,
                setsigdef=forks.RESET,
            )
        finally:
            self._lift_file_limit()
        if tripwire:
            self._tripwires[pid] = os.pipe()
        for end in self._tripwires[pid] if tripwire else ():
            fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        self.await_exit(pid, on_exit)
        return pid

    def fork(self, main: Callable[[], NoReturn], on_exit: Callable[[int], object]) -> int:
        """Start more of ourselves, in a new group and with no input."""

        def begin() -> NoReturn:
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            os.setpgid(0, 0)
            main()

        self.await_exit(pid := forks.start(begin), on_exit)
        return pid

    def awaits(self, pid: int) -> bool:
        """It has not been reaped, so the number is still its own."""
        return pid in self._waiting

    def await_exit(self, pid: int, on_exit: Callable[[int], object]) -> None:
        self._waiting[pid], self.are_gone = on_exit, False

    def reap(self) -> None:
        exits = []
        try:
            while (changed := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = changed
                if pid in self.traps:
                    self.traps.pop(pid)(status)
                if pid in self._waiting and not os.WIFSTOPPED(status):  # orphans are not judged
                    exits.append((self._waiting.pop(pid), status))
        except ChildProcessError:  # for a subreaper, proof that no descendant is left
            self.are_gone = True
        if self.aside:
            groups = {root.group for root in procfs.own_children()}
            self.aside &= groups
            self.are_gone |= groups <= self.aside and not self._waiting.keys() - self.aside
        for group in self._tripwires.keys() - self.aside if self.are_gone else ():
            for end in self._tripwires.pop(group):
                os.close(end)
        if exits:
            self.before_reaping()
        for on_exit, status in exits:
            on_exit(os.waitstatus_to_exitcode(status))
        self.after_reaping()

    def everything(self) -> list[Process]:
        return procfs.with_descendants(self._roots())

    def family(self, group: int) -> list[Process]:
        """A child, the orphans of its group, and all below them."""
        roots = procfs.own_children()
        return procfs.with_descendants(root for root in roots if group in (root.pid, root.group))

    def signal_all(self, *signums: int) -> None:
        for process in self.everything():
            process.send(*signums)

    def _roots(self) -> list[Process]:
        return [root for root in procfs.own_children() if root.group not in self.aside]

    def _lift_file_limit(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1],) * 2)
