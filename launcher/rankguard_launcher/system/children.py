"""Starting processes and seeing them out. It signals only descendants."""

import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from rankguard_launcher.system import forks, procfs
from rankguard_launcher.system.procfs import Process

CLOSED = -1

OnExit = Callable[[int], object]  # gets the exit status, or minus the signal that killed it


class Children:
    """The descendants of one subreaper: of this process, or of a rank's thin parent."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.before_reaping: Callable[[], object] = lambda: None
        self.after_reaping: Callable[[], object] = lambda: None
        self.are_gone = True  # no descendant is left, but for bystanders and those aside
        self.aside: set[int] = set()  # process groups that are no part of the attempt
        self.bystanders: set[int] = set()  # pids and process groups that are no part of the job
        self._waiting: dict[int, OnExit] = {}
        self._tripwires: dict[int, Callable[[], object]] = {}  # by group, the way to remove each

    async def spawn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_exit: OnExit,
        fds: Mapping[int, int],
        blocked: Iterable[int] = (),
    ) -> int:
        """Start a process in a new group, with each `fds[n]` as its descriptor n, or CLOSED."""
        raise NotImplementedError

    def reap(self) -> None:
        raise NotImplementedError

    def awaits(self, pid: int) -> bool:
        """Its exit has yet to be reported."""
        return pid in self._waiting

    def await_exit(self, pid: int, on_exit: OnExit) -> None:
        self._waiting[pid], self.are_gone = on_exit, False
        self.bystanders.discard(pid)

    def roots(self) -> list[Process]:
        """The children, which include every orphan."""
        children = procfs.children_finder()(self.pid)
        return [child for child in children if self.bystanders.isdisjoint((child.pid, child.group))]

    def everything(self) -> list[Process]:
        return procfs.with_descendants(r for r in self.roots() if r.group not in self.aside)

    def roots_of(self, group: int) -> list[Process]:
        """A child, and the orphans of its group."""
        return [root for root in self.roots() if group in (root.pid, root.group)]

    def family(self, group: int) -> list[Process]:
        """A child, the orphans of its group, and all below them."""
        return procfs.with_descendants(self.roots_of(group))

    def signal_all(self, *signums: int) -> None:
        for process in self.everything():
            process.send(*signums)

    def _note_exits(self, statuses: Iterable[tuple[int, int]], has_children: bool) -> None:
        exits = [(self._waiting.pop(pid), s) for pid, s in statuses if pid in self._waiting]
        self.are_gone |= not has_children
        if self.aside or self.bystanders:
            # Twice, since a listing may skip a child while another is being reaped.
            groups = {root.group for root in self.roots() + self.roots()}
            self.aside &= groups
            self.are_gone |= groups <= self.aside and not self._waiting.keys() - self.aside
        for group in self._tripwires.keys() - self.aside if self.are_gone else ():
            self._tripwires.pop(group)()
        if exits:
            self.before_reaping()
        for on_exit, status in exits:
            on_exit(os.waitstatus_to_exitcode(status))
        self.after_reaping()


class OwnChildren(Children):
    def __init__(self) -> None:
        super().__init__(os.getpid())
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._lift_file_limit()

    async def spawn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_exit: OnExit,
        fds: Mapping[int, int],
        blocked: Iterable[int] = (),
    ) -> int:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            pid = os.posix_spawnp(
                argv[0],
                list(argv),
                environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, ours, n) for n, ours in fds.items()],
                setpgroup=0,
                setsigmask=blocked,
                setsigdef=forks.RESET,
            )
        finally:
            self._lift_file_limit()
        self.await_exit(pid, on_exit)
        return pid

    def fork(self, main: Callable[[], NoReturn], on_exit: OnExit, keep: Sequence[int] = ()) -> int:
        """Start more of ourselves, in a new group and with no input."""

        def begin() -> NoReturn:
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            os.setpgid(0, 0)
            main()

        self.await_exit(pid := forks.start(begin, keep), on_exit)
        return pid

    def reap(self) -> None:
        statuses, has_children = [], True
        try:
            while (changed := os.waitpid(-1, os.WNOHANG))[0]:
                statuses.append(changed)
        except ChildProcessError:  # for a subreaper, proof that no descendant is left
            has_children = False
        self._note_exits(statuses, has_children)

    def _lift_file_limit(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1],) * 2)


def tripwire(group: int) -> tuple[int, int]:
    """The kernel kills the group once all that hold this pipe have died.

    The group owns both ends, and the end that closes first sends the other's signal, SIGKILL.
    """
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def bystanders_of(pid: int) -> set[int]:
    """The children that it has before the job starts, as of a shell that has exec'd us."""
    return {n for child in procfs.children_finder()(pid) for n in (child.pid, child.group)}
