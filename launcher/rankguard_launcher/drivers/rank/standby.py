"""A process that is started ahead of its attempt. _hook/_rankguard_standby.py is the other side."""

import marshal
import os
import signal
import socket
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankguard_launcher.system import priority
from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.runtime import Runtime

VARIABLE = "_RANKGUARD_WARM"  # "learn", or the descriptor of a standby's line
_MARSHAL_VERSION = 2  # the job's Python may be older than ours


class Import(NamedTuple):
    name: str
    changed: list[str]  # the variables that had been set or removed by then


class Standby:
    def __init__(
        self,
        runtime: Runtime,
        argv: list[str],
        environ: Mapping[str, str],
        on_answer: Callable[[str], object],
    ) -> None:
        """`on_answer` hears of each import: nothing if it went well, or else why it did not."""
        self.sent = 0  # imports
        self.is_busy, self.is_alive = False, True
        self._children, self._environ, self._on_answer = runtime.children, environ, on_answer
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reading, writing = os.pipe()  # so that Python makes the streams that a rank mostly has
        try:
            theirs.set_inheritable(True)
            environ = {**environ, VARIABLE: str(theirs.fileno())}
            fds = {0: reading, 1: writing, 2: writing}
            self.pid = self._children.spawn(argv, environ, self._exited, fds, (), True)
        finally:
            for fd in (theirs.detach(), reading, writing):
                os.close(fd)
        self._children.aside.add(self.pid)
        self._must_pause = not priority.lower(self.pid)
        self._line = Stream(runtime.loop, ours)
        self._line.on_data = self._answered

    def load(self, wanted: Import) -> None:
        self.sent, self.is_busy = self.sent + 1, True
        self._line.write(marshal.dumps(("load", *wanted, self._must_pause), _MARSHAL_VERSION))

    def become_rank(
        self, environ: Mapping[str, str], fds: Mapping[int, int], on_exit: Callable[[int], object]
    ) -> None:
        """Each `fds[n]` becomes its descriptor n."""
        names = {*environ, *self._environ}
        changes = {n: environ.get(n) for n in names if environ.get(n) != self._environ.get(n)}
        priority.restore(self._children.family(self.pid))
        self._children.aside.discard(self.pid)
        self._children.await_exit(self.pid, on_exit)
        self._line.on_data = lambda _: None
        order = marshal.dumps(("go", changes, list(fds)), _MARSHAL_VERSION)
        self._line.write(order, list(map(os.dup, fds.values())))

    def kill(self) -> None:
        self._line.close()
        family = self._children.family(self.pid)
        for process in family:
            process.send(signal.SIGKILL)
        priority.restore(family)  # or a busy machine would not let it exit

    def _answered(self, answer: bytes) -> None:
        self.is_busy = False
        self._on_answer(answer[1:].decode(errors="replace"))

    def _exited(self, _: int) -> None:
        self.is_alive = False
        self.kill()
