"""A pipe for a child's output that keeps its last lines, and may pass it on to an outlet."""

import os

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.outlet import Outlet

_KEPT = 16384
_BACKLOG = 16  # chunks; past this the child waits for the reader, as it would without us


class Tap:
    def __init__(self, loop: Loop, outlet: Outlet | None = None) -> None:
        self._loop, self._outlet = loop, outlet
        self._reading, self.writing = os.pipe()  # the caller closes `writing`
        self._tail = b""
        os.set_blocking(self._reading, False)
        self._resume()

    def last_lines(self, count: int = 10) -> str:
        self.drain()
        lines = self._tail.decode(errors="replace").strip().replace("\r\n", "\n").split("\n")
        return "\n".join(line.rpartition("\r")[2][:500] for line in lines[-count:])

    def drain(self) -> None:
        for _ in range(_BACKLOG):
            self._read()

    def close(self) -> None:
        if self._reading >= 0:
            self._loop.forget(self._reading)
            os.close(self._reading)
            self._reading = -1

    def _resume(self) -> None:
        if self._reading >= 0:
            self._loop.watch(self._reading, self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._reading, 1 << 16)
        except OSError:  # empty, or closed already
            return
        self._tail = (self._tail + data)[-_KEPT:]
        if not data or (self._outlet and self._outlet.is_closed):  # SIGPIPE is its due
            self.close()
        elif self._outlet:
            self._outlet.write(data)
            if self._outlet.backlog > _BACKLOG:
                self._loop.forget(self._reading)
                self._outlet.when_idle(self._resume)
