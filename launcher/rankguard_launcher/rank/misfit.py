"""Noticing that the rank's MPI library and its launcher do not speak the same protocol."""

import os
from collections.abc import Callable

from rankguard_launcher import protocol as p
from rankguard_launcher.schedulers import mpi
from rankguard_launcher.schedulers.placement import Place
from rankguard_launcher.system.runtime import Runtime


class Misfit:
    def __init__(self, runtime: Runtime, place: Place, send: Callable[[p.Message], object]) -> None:
        self.vendor = ""  # known once a Python rank has loaded its library
        self._runtime, self._place, self._send = runtime, place, send
        self._dialled = False

    def started(self, argv: list[str], pid: int) -> None:
        """The rank's --each command runs."""

    def dialled(self) -> None:
        """The rank has opened its connection to the launcher."""
        self._dialled = True

    def wrong_size(self, size: int) -> p.Failed:
        message = f"MPI made a world of {size}, but {self._place.size} ranks were started"
        fix = self._fix() or "Start the job with the launcher that belongs to this MPI library."
        return p.Failed("setup-failed", 125, message, "", fix)

    def explain(self, status: int, output: str = "") -> p.Failed | None:
        """The set-up error behind the rank's exit or abort, if there is one."""
        if not status:
            return None
        self.vendor = self.vendor or mpi.vendor_that_failed_init(output)
        if self.vendor and self._place.size > 1 and not self._dialled and (fix := self._fix()):
            return p.Failed("setup-failed", 125, "MPI_Init could not join the other ranks", "", fix)
        return None

    def _fix(self) -> str:
        return mpi.mismatch(self.vendor, self._place.launcher, os.environ)
