"""A process that is started ahead of its attempt. _hook/_rankguard_standby.py is the other side."""

import marshal
import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rankguard_launcher.features.warm import priority, streams
from rankguard_launcher.system import python
from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.parent_link import Parent

VARIABLE = "_RANKGUARD_WARM"  # "live", or the descriptors of a standby's two lines
_STDOUT = "_RANKGUARD_STDOUT"
_ADDRESSES = ("_RANKGUARD_", "PMI_FD", "PMIX_SERVER_URI")  # of the supervisor; new in each attempt
_MARSHAL_VERSION = 2  # the job's Python may be older than ours
_HALT_WAIT = 0.5


class Surroundings(NamedTuple):
    """What a process starts with, and its libraries may look at."""

    argv: list[str]
    environ: dict[str, str]
    kinds: list[streams.Kind]  # of its standard streams
    cpus: set[int]

    def difference(self, other: "Surroundings") -> str:
        for name in sorted({*self.environ, *other.environ}):
            if self.environ.get(name) != other.environ.get(name) and not name.startswith(
                _ADDRESSES
            ):
                return name
        if self.kinds != other.kinds:
            return "the kind or size of a standard stream"
        return "" if (self.argv, self.cpus) == (other.argv, other.cpus) else "the command's place"


class Standby:
    def __init__(self, parent: Parent, surroundings: Surroundings, on_held: Callable[[], object]):
        self.surroundings = surroundings
        self.is_held, self.is_alive, self.has_extras = False, True, False
        self.remark = ""  # on what it has left out
        self.groups: list[int] = []  # its own, and its tracer's
        self._parent, self._children, self._on_held = parent, parent.children, on_held
        self._stand_ins: list[int] = []

    async def start(self, stop_before: int, on_unfit: Callable[[int, str], object]) -> None:
        """Imports are numbered from 1. `on_unfit` hears which of them it must not make, and why."""
        parent = self._parent
        (line, far_line), (to_tracer, to_standby), (reports, far_reports) = (
            socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(3)
        )
        self._line, self._reports = Stream(parent.loop, line), Stream(parent.loop, reports)
        self._line.on_data = self._held
        self._reports.on_data = lambda data: on_unfit(*marshal.loads(data))
        try:
            with far_line, to_tracer:
                self.pid = await self._spawn(far_line, to_tracer)
            argv = python.command("rankguard_launcher.features.warm.tracer.main", str(self.pid))
            fds = {0: to_standby.fileno(), 1: far_reports.fileno(), 2: parent.null}
            tracer = await self._spawn_aside(argv, parent.environ, lambda _: None, fds, set())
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

    async def halt(self) -> None:
        """If it is still loading, it stops before its next module. That seldom takes 10 ms."""
        self._on_held = lambda: None
        self._restore_priority()
        if self.is_alive and not self.is_held:
            self._order("halt")
            await self._parent.loop.until(lambda: self.is_held or not self.is_alive, _HALT_WAIT)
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

    async def _spawn(self, *sockets: socket.socket) -> int:
        argv, environ, kinds, cpus = self.surroundings
        fds = {self._parent.high_fd(1 + n): sock.fileno() for n, sock in enumerate(sockets)}
        self._environ = environ | {VARIABLE: " ".join(map(str, fds))}
        for number, kind in enumerate(kinds):
            ends = streams.make(kind, is_input=number == 0)
            fds[number], self._stand_ins = ends[0], self._stand_ins + ends
        if _STDOUT in environ:
            stdout = os.fstat(fds[1])
            self._environ[_STDOUT] = f"{stdout.st_dev}:{stdout.st_ino}"
        return await self._spawn_aside(argv, self._environ, self._exited, fds, cpus)

    async def _spawn_aside(
        self,
        argv: list[str],
        environ: Mapping[str, str],
        on_exit: Callable[[int], object],
        fds: Mapping[int, int],
        cpus: set[int],
    ) -> int:
        pid = await self._children.spawn(argv, environ, on_exit, fds, (), cpus, is_aside=True)
        self.groups.append(pid)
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
