"""This rank's membership of the MPI world: its PMI connection, and its shared memory."""

import contextlib
import os
from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from rankguard_launcher.drivers.agent.mismatch import Mismatch
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.waiting import Answers
from rankguard_launcher.sites import pmi
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import shm
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.procfs import Process

_LOOK_AFTER = 0.05  # a rank mostly maps its shared memory just after it has talked to the launcher
_INIT_TAKES = 30.0  # at most, from its last word with the launcher


class World:
    def __init__(
        self,
        runtime: Parent,
        place: Place,
        send: Callable[[p.Message], object],
        on_abort: Callable[[int], object],
        is_passive: bool,
    ) -> None:
        self.mismatch = Mismatch(runtime, place, send, only_warns=is_passive)
        self._runtime, self._send, self._on_abort = runtime, send, on_abort
        self.answers, self.can_answer = Answers(), set[int]()  # see rules/waiting.py; and pids
        self._size = place.size
        self._relays: list[Any] = []
        self.uses_mpi = False
        self.on_barrier: list[Callable[[], object]] = []
        self._files: set[str] = set()
        self._look = Timer()
        self._talked_at, self._died_in_init = -inf, False

    @property
    def unfinalized(self) -> bool:
        return any(relay.unfinalized for relay in self._relays)

    @property
    def finalized(self) -> bool:
        return any(relay.finalized for relay in self._relays)

    @property
    def at_barrier(self) -> bool:
        """The rank waits at its launcher's barrier, as it does in MPI_Init and MPI_Finalize."""
        return any(relay.at_barrier for relay in self._relays)

    def joined(self, size: int, vendor: str, is_command: bool) -> bool:
        """A Python process has come out of MPI_Init. False if that ends the job."""
        self.mismatch.vendor = vendor
        if is_command and size != self._size:
            self.mismatch.report(self.mismatch.wrong_size(size))
            if not self.mismatch.only_warns:
                return False
        self.note_shared_memory()  # Open MPI 5 never removes the file of a world of one
        return True

    @contextlib.contextmanager
    def joining(self, environ: dict[str, str], fds: dict[int, int]) -> Iterator[None]:
        """Start the rank within this, with these."""
        parts = self._runtime, environ, self._talked, self._on_abort
        self._relays = [relay := pmi.PmiRelay(*parts)]
        if "PMIX_RANK" in environ:
            from rankguard_launcher.sites.pmix import PmixRelay

            self._relays.append(PmixRelay(*parts))
        fds |= relay.fds
        yield
        for fd in relay.fds.values():
            os.close(fd)

    def drain(self) -> None:
        for relay in self._relays:
            relay.drain()

    def close(self) -> None:
        """The rank never began MPI_Init, so its PMI connection is as new."""
        for relay in self._relays:
            relay.close()

    async def finish(self) -> bool:
        """False if the rank has said nothing to its launcher."""
        for relay in self._relays:
            await relay.finish()
        return self.uses_mpi

    def note_shared_memory(self, processes: list[Process] | None = None) -> None:
        """Look while the rank lives: once it is dead, nothing says which files were its own."""
        self._look.cancel()
        files = shm.files_of(processes or self._runtime.children.everything())
        if not files <= self._files:
            self._files |= files
            self._runtime.notes.add(shared_memory=sorted(self._files))

    def note_death(self) -> None:
        """A rank that dies in MPI_Init may leave a file that we have had no chance to see."""
        has_line = not self._runtime.environ.keys().isdisjoint(("PMI_FD", "PMIX_RANK"))
        self._died_in_init |= not has_line or self._runtime.loop.now < self._talked_at + _INIT_TAKES

    def rank_is_gone(self) -> None:
        self._look.cancel()
        for relay in self._relays:
            relay.rank_is_gone()

    async def remove_shared_memory(self, patience: float, on_wait: Callable[[], None]) -> list[str]:
        """Returns the files that may be the rank's, and are left in doubt."""
        loop, cut_short = self._runtime.loop, self._died_in_init
        return await shm.remove_once_free(loop, self._files, cut_short, patience, on_wait)

    def _talked(self) -> None:
        if self._runtime.loop.now > self._talked_at + _LOOK_AFTER:
            self._look.cancel()  # it may be far off by now
        self._talked_at = self._runtime.loop.now
        if not self.uses_mpi:
            self.uses_mpi = True
            self.mismatch.uses_mpi()
            self._send(p.EnteredMpiInit())
        for callback in self.on_barrier if self.at_barrier else ():
            with self._runtime.loop.only_watching():
                callback()
        if not self._look.callback:
            self._look = self._runtime.loop.later(_LOOK_AFTER, self._keep_looking)

    def _keep_looking(self) -> None:
        """On a busy host, MPI_Init maps its files late. So we go on looking, ever more rarely."""
        self.note_shared_memory()
        loop = self._runtime.loop
        if (quiet_for := loop.now - self._talked_at) < _INIT_TAKES:
            pause = max(min(quiet_for, _INIT_TAKES - quiet_for), _LOOK_AFTER)
            self._look = loop.later(pause, self._keep_looking)
