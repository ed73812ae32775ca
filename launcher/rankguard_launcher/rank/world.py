"""This rank's membership of the MPI world: its line to the launcher, and its shared memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from rankguard_launcher import protocol as p
from rankguard_launcher.rank import pmi
from rankguard_launcher.rank.misfit import Misfit
from rankguard_launcher.schedulers.placement import Place
from rankguard_launcher.system import shm
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

_LOOK_AFTER = 0.05  # a rank maps its shared memory just after it has talked to the launcher


class World:
    def __init__(
        self,
        runtime: Runtime,
        place: Place,
        send: Callable[[p.Message], object],
        on_abort: Callable[[int], object],
    ) -> None:
        self.misfit = Misfit(runtime, place, send)
        self._runtime, self._send, self._on_abort = runtime, send, on_abort
        self._relays: list[Any] = []
        self._dialled = False
        self._files: set[str] = set()
        self._look = Timer()

    @property
    def unfinalized(self) -> bool:
        return any(relay.unfinalized for relay in self._relays)

    @contextlib.contextmanager
    def joining(self, environ: dict[str, str]) -> Iterator[None]:
        """Start the rank within this, with `environ`."""
        kinds: list[Any] = [pmi.PmiRelay]
        if "PMIX_RANK" in environ:
            from rankguard_launcher.rank.pmix import PmixRelay

            kinds.append(PmixRelay)
        self._relays = [k(self._runtime.loop, environ, self._talked, self._on_abort) for k in kinds]
        yield
        self._relays[0].spawned()

    def drain(self) -> None:
        for relay in self._relays:
            relay.drain()

    def finish(self) -> None:
        for relay in self._relays:
            relay.finish()
        if not self._relays:
            pmi.hang_up(os.environ)

    def note_shared_memory(self, processes: list[Process] | None = None) -> None:
        """Look while the rank lives: once it is dead, nothing says which files were its own."""
        self._look.cancel()
        files = shm.files_of(processes or self._runtime.children.everything())
        if not files <= self._files:
            self._files |= files
            self._runtime.guard.bequeath(shared_memory=sorted(self._files))

    def rank_is_gone(self) -> None:
        for relay in self._relays:
            relay.rank_is_gone()
        shm.remove(self._files)

    def _talked(self) -> None:
        if not self._dialled:
            self._dialled = True
            self.misfit.dialled()
            self._send(p.Dialled())
        if not self._look.callback:
            self._look = self._runtime.loop.later(_LOOK_AFTER, self.note_shared_memory)
