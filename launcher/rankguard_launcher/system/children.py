"""Starting processes and seeing them out. The only reaper; it kills only descendants."""

import fcntl
import os
import resource
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence

from rankguard_launcher.system import procfs
from rankguard_launcher.system.loop import Loop, Timer
from rankguard_launcher.system.procfs import Process

GIVE_UP_AFTER = 0.5  # a process that KILL has not ended by then is stuck in the kernel
_RESET = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP, signal.SIGHUP}


class Children:
    def __init__(self, loop: Loop) -> None:
        self.before_reaping: Callable[[], object] = lambda: None
        self.after_reaping: Callable[[], object] = lambda: None
        self._loop = loop
        self._waiting: dict[int, Callable[[int], object]] = {}
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._lift_file_limit()
        self._on_empty: Callable[[list[str]], object] | None = None
        self._killing = False
        self._timer = Timer()

    def spawn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_exit: Callable[[int], object],
        fds: Mapping[int, int],
        blocked: Iterable[int] = (),
        tripwire: bool = False,
    ) -> int:
        """Start a process in a new group, with each `fds[n]` as its descriptor n.

        `on_exit` gets its exit status, or minus the signal that killed it. With a tripwire, the
        kernel kills the group if we die, even if our guard dies with us: the group owns a pipe
        whose other end only we hold, and the pipe's I/O signal is SIGKILL.
        """
        wire = list(os.pipe()) if tripwire else []
        try:
            if wire:
                os.set_inheritable(wire[0], True)
            moves = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in fds.items()]
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            pid = os.posix_spawnp(
                argv[0],
                list(argv),
                environ,
                file_actions=moves,
                setpgroup=0,
                setsigmask=blocked,
                setsigdef=_RESET,
            )
        except (OSError, ValueError):
            for fd in wire:
                os.close(fd)
            raise
        finally:
            self._lift_file_limit()
        if wire:
            fcntl.fcntl(wire[0], fcntl.F_SETOWN, -pid)
            fcntl.fcntl(wire[0], fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(wire[0], fcntl.F_SETFL, os.O_ASYNC)
            os.close(wire[0])  # the other end stays open for as long as we live
        self._waiting[pid] = on_exit
        return pid

    def reap(self) -> None:
        exits, empty = [], False
        try:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] in self._waiting:  # orphans are reaped, not judged
                    exits.append((self._waiting.pop(exited[0]), exited[1]))
        except ChildProcessError:  # for a subreaper, proof that no descendant is left
            empty = True
        if exits:
            self.before_reaping()
        for on_exit, status in exits:
            on_exit(os.waitstatus_to_exitcode(status))
        self.after_reaping()
        if self._on_empty and empty and not self._waiting:
            self._finish([])
        elif self._killing:
            self.signal_all(signal.SIGKILL)  # what was forked while we last looked

    def everything(self) -> list[Process]:
        return procfs.with_descendants(procfs.own_children())

    def family(self, group: int) -> list[Process]:
        """A child, the orphans of its group, and all below them."""
        roots = procfs.own_children()
        return procfs.with_descendants(root for root in roots if group in (root.pid, root.group))

    def signal_all(self, *signums: int) -> None:
        for process in self.everything():
            process.send(*signums)

    def terminate(
        self, targets: Iterable[Process], grace: float, on_empty: Callable[[list[str]], object]
    ) -> None:
        """TERM the targets, KILL everything after the grace, and call back with what is left."""
        self._on_empty = on_empty
        for process in targets:
            process.send(signal.SIGTERM, signal.SIGCONT)  # a stopped process handles nothing
        self._timer = self._loop.later(grace, self.kill)
        self.reap()

    def kill(self) -> None:
        if self._on_empty and not self._killing:
            self._killing = True
            self._timer.cancel()
            self._timer = self._loop.later(GIVE_UP_AFTER, self._give_up)
            self.reap()

    def _give_up(self) -> None:
        self.reap()
        self._finish([f"pid {p.pid} ({p.name})" for p in self.everything() if p.state != "Z"])

    def _finish(self, left: list[str]) -> None:
        on_empty, self._on_empty, self._killing = self._on_empty, None, False
        self._timer.cancel()
        if on_empty:
            on_empty(left)

    def _lift_file_limit(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit[1],) * 2)
