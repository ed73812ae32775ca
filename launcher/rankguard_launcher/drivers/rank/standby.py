"""A process that is started ahead of its attempt. _hook/_rankguard_standby.py is the other side."""

import marshal
import os
import select
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rankguard_launcher.system import priority, python, stand_ins
from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.runtime import Runtime

VARIABLE = "_RANKGUARD_WARM"  # "live", or the descriptors of a standby's two lines
_STDOUT = "_RANKGUARD_STDOUT"
_ADDRESSES = ("_RANKGUARD_", "PMI_FD", "PMIX_SERVER_URI")  # of the supervisor; new in each attempt
_MARSHAL_VERSION = 2  # the job's Python may be older than ours
_HALT_WAIT = 500  # ms


class Surroundings(NamedTuple):
    """What a process starts with, and its libraries may look at."""

    argv: list[str]
    environ: dict[str, str]
    streams: list[stand_ins.Kind]
    cpus: set[int]

    def difference(self, other: "Surroundings") -> str:
        for name in sorted({*self.environ, *other.environ}):
            if self.environ.get(name) != other.environ.get(name) and not name.startswith(
                _ADDRESSES
            ):
                return name
        if self.streams != other.streams:
            return "the kind or size of a standard stream"
        return "" if (self.argv, self.cpus) == (other.argv, other.cpus) else "the command's place"


class Standby:
    def __init__(
        self,
        runtime: Runtime,
        surroundings: Surroundings,
        stop_before: int,
        on_held: Callable[[], object],
        on_unfit: Callable[[int, str], object],
    ) -> None:
        """Imports are numbered from 1. `on_unfit` hears which of them it must not make, and why."""
        self.surroundings = surroundings
        self.is_held, self.is_alive, self.has_extras = False, True, False
        self.remark = ""  # on what it has left out
        self.groups: list[int] = []  # its own, and its tracer's
        self._children, self._on_held = runtime.children, on_held
        self._stand_ins: list[int] = []
        (line, far_line), (to_tracer, to_standby), (reports, far_reports) = (
            socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(3)
        )
        self._line, self._reports = Stream(runtime.loop, line), Stream(runtime.loop, reports)
        self._line.on_data = self._held
        self._reports.on_data = lambda data: on_unfit(*marshal.loads(data))
        try:
            with far_line, to_tracer:
                self.pid = self._spawn(far_line, to_tracer)
            argv = python.command("rankguard_launcher.drivers.tracer.main", str(self.pid))
            fds = {0: to_standby.fileno(), 1: far_reports.fileno(), 2: runtime.null}
            tracer = self._spawn_aside(argv, os.environ, lambda _: None, fds)
        except OSError:
            self.kill()
            raise
        finally:
            to_standby.close()
            far_reports.close()
        must_pause = not all([priority.lower(pid) for pid in self.groups])  # noqa: C419
        self._order("begin", tracer, stop_before, must_pause)

    def load_extras(self, *facts: object) -> None:
        self.is_held, self.has_extras = False, True
        self._order("extras", *facts)

    def halt(self) -> None:
        """If it is still loading, it stops before its next module. That seldom takes 10 ms."""
        self._on_held = lambda: None
        self._restore_priority()
        if self.is_alive and not self.is_held:
            self._order("halt")
            waiting = select.poll()
            waiting.register(self._line.socket, select.POLLIN)
            waiting.poll(_HALT_WAIT)
            self._line.drain()
        self._reports.drain()

    def become_rank(
        self, environ: Mapping[str, str], fds: Mapping[int, int], on_exit: Callable[[int], object]
    ) -> None:
        """Each `fds[n]` becomes its descriptor n."""
        names = {*environ, *self._environ}
        changes = {n: environ.get(n) for n in names if environ.get(n) != self._environ.get(n)}
        self._children.aside.discard(self.pid)
        self._children.await_exit(self.pid, on_exit)
        self._line.on_data = lambda _: None
        self._line.on_close = self._close
        order = marshal.dumps(("go", self.surroundings.argv, changes, list(fds)), _MARSHAL_VERSION)
        self._line.write(order, list(map(os.dup, fds.values())))

    def kill(self) -> None:
        self.is_alive = False
        for group in self.groups:
            for process in self._children.family(group):
                process.send(signal.SIGKILL)
        self._restore_priority()  # or a busy machine would not let it exit
        self._close()

    def _spawn(self, *lines: socket.socket) -> int:
        argv, environ, streams, cpus = self.surroundings
        fds = {}
        for number, kind in enumerate(streams):
            ends = stand_ins.make(kind, is_input=number == 0)
            fds[number], self._stand_ins = ends[0], self._stand_ins + ends
        self._environ = environ | {VARIABLE: " ".join(str(line.fileno()) for line in lines)}
        if _STDOUT in environ:
            stdout = os.fstat(fds[1])
            self._environ[_STDOUT] = f"{stdout.st_dev}:{stdout.st_ino}"
        for line in lines:
            line.set_inheritable(True)
        ours = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cpus)
        try:
            return self._spawn_aside(argv, self._environ, self._exited, fds)
        finally:
            os.sched_setaffinity(0, ours)

    def _spawn_aside(
        self,
        argv: list[str],
        environ: Mapping[str, str],
        on_exit: Callable[[int], object],
        fds: Mapping[int, int],
    ) -> int:
        self.groups.append(pid := self._children.spawn(argv, environ, on_exit, fds, (), True))
        self._children.aside.add(pid)
        return pid

    def _order(self, *words: Any) -> None:
        self._line.write(marshal.dumps(words, _MARSHAL_VERSION))

    def _restore_priority(self) -> None:
        for group in self.groups:
            priority.restore(self._children.family(group))

    def _held(self, answer: bytes) -> None:
        self.is_held, self.remark = True, answer[1:].decode(errors="replace")
        self._on_held()

    def _exited(self, _: int) -> None:
        self._reports.drain()
        self.kill()

    def _close(self) -> None:
        self._line.close()
        self._reports.close()
        while self._stand_ins:
            os.close(self._stand_ins.pop())
