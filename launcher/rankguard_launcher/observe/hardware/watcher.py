"""An agent's side of watcher_process.py: what NVML says of one set of GPUs. Nothing here blocks."""

import signal
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rankguard_launcher.model import hardware
from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import HardwareEvent
from rankguard_launcher.system import python
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Runtime

_ERRORS = {  # NVML's
    15: (hardware.FAULT, "fell off the bus"),
    16: (hardware.FAULT, hardware.of_repair(1)),
    999: (hardware.UNCLEAR, "gives its driver an unknown error"),
}
_EXIT_WAIT = 1.0
_PROCESS = f"{__package__}.watcher_process"
COMMAND = python.command("rankguard_launcher.entry", _PROCESS, function="helper")


class Gpu(Data):
    number: int
    uuid: str
    address: str
    error: int = 0
    name: str = ""
    has_events: bool = False
    repair: int | None = None
    throttling: int = 0
    memory: int | None = None  # bytes in use
    users: Sequence[Sequence[int]] = ()  # each one's pid and bytes
    percent: int | None = None

    def conditions(self) -> Iterator[HardwareEvent]:
        """What is wrong with it now, whenever that began."""
        found = [_ERRORS[self.error]] if self.error in _ERRORS else []
        found += [(hardware.FAULT, hardware.of_repair(self.repair))] if self.repair else []
        for kind, what in found:
            yield HardwareEvent(f"GPU {self.number}", what, kind, None, self.uuid)


class Watcher:
    def __init__(self, runtime: Runtime) -> None:
        self.gpus: list[Gpu] = []  # as of the latest reading
        self.first: list[Gpu] = []
        self.on_reading: Callable[[], object] = lambda: None
        self.on_xid: Callable[[int, HardwareEvent], object] = lambda *_: None  # with the GPU
        self.runtime, self.started_at = runtime, runtime.loop.now
        self._asked = self._answered = self._pid = 0
        ours, self._theirs = socket.socketpair()
        self._link = Link(runtime.loop, ours)
        self._link.on_message = self._hear

    @property
    def is_gone(self) -> bool:
        return self._link.closed

    async def start(self, environ: Mapping[str, str]) -> None:
        children, line = self.runtime.children, self._theirs.fileno()
        fds = {0: line, 1: line, 2: self.runtime.null}
        with self._theirs:
            try:
                blocked = signal.valid_signals()  # Slurm may signal every process
                self._pid = await children.spawn(COMMAND, environ, lambda _: None, fds, blocked)
            except OSError:  # the job has used up `ulimit -u`
                return
        children.aside.add(self._pid)
        self.ask()

    def ask(self) -> None:
        self._asked += 1
        self._link.write(b"?")

    async def look(self, timeout: float) -> bool:
        """Whether a fresh reading has come in time."""
        self.ask()
        wanted = self._asked
        await self.runtime.loop.until(lambda: self._answered >= wanted or self.is_gone, timeout)
        return self._answered >= wanted

    async def stop(self) -> None:
        self._link.close()
        children = self.runtime.children
        for process in children.family(self._pid) if children.awaits(self._pid) else ():
            process.send(signal.SIGKILL)
        await self.runtime.loop.until(lambda: not children.awaits(self._pid), _EXIT_WAIT)

    def _hear(self, message: dict[str, Any]) -> None:
        with self.runtime.loop.only_watching():
            match message:
                case {"asked": asked, "gpus": gpus}:
                    self._answered, self.gpus = asked, [Gpu(**gpu) for gpu in gpus]
                    self.first = self.first or self.gpus
                    self.on_reading()
                case {"xid": xid, "number": number, "uuid": uuid, "repair": repair}:
                    if meaning := hardware.of_xid(xid, repair):
                        kind, what = meaning
                        self.on_xid(number, HardwareEvent(f"GPU {number}", what, kind, xid, uuid))
