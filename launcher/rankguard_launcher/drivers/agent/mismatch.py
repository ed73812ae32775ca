"""Noticing that the rank's MPI library and its launcher do not speak the same protocol.

Such a library seldom fails: it makes each rank a world of one, which nobody tells us. So until the
rank opens its connection to the launcher, we look at its processes, ever more rarely. One that has
initialised a library with no way to the other ranks fails the job at once. One that came and went
too fast for that is judged by whether its program calls MPI_Init.

A rank that loads PyTorch has a world of its own, and is left alone.
"""

import os
from collections.abc import Callable

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.sites import linkage, mpi
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import procfs, programs
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.parent_link import Parent

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 10.0
_PAUSE_BY_AGE = 1 / 4
_CLOSER = 10  # times as often, while a process has loaded a library that could not join
_SLOWEST_INIT = 1.0  # a program that has not called MPI_Init by then is not presumed to


class Mismatch:
    def __init__(
        self, runtime: Parent, place: Place, send: Callable[[p.Message], object], only_warns: bool
    ) -> None:
        self.only_warns = only_warns  # the launcher would have run them, and they may be meant
        self.vendor = ""  # known once a Python rank has loaded its library
        self._runtime, self._place, self._send = runtime, place, send
        self._uses_mpi = self._is_suspicious = False
        self._argv: list[str] = []  # the command, for as long as it is under watch
        self._timer = Timer()
        self._first_seen: dict[str, float] = {}  # programs that have loaded an MPI library
        self._cleared: set[str] = set()  # those of them that can join, or make no use of it
        self._pending: p.Failed | None = None  # held until the rank exits

    def started(self, argv: list[str], pid: int) -> None:
        """The rank's command runs."""
        if self._place.size > 1 and self._place.launcher in ("", "slurm", "pmi", "openmpi"):
            self._argv, loop = argv, self._runtime.loop
            since = loop.now
            self._timer = loop.later(_SHORTEST_PAUSE, lambda: self._look(pid, since))

    def uses_mpi(self) -> None:
        """The rank has opened its connection to the launcher."""
        self._uses_mpi = True
        self._stop_watching()

    def report(self, failure: p.Failed) -> None:
        warning = p.Warn("world", f"{failure.message}. {failure.hint}")
        self._send(warning if self.only_warns else failure)

    def wrong_size(self, size: int) -> p.Failed:
        message = f"MPI made a world of {size}, but {self._place.size} ranks were started"
        fix = self._fix() or "Start the job with the launcher that belongs to this MPI library."
        return p.Failed(v.SETUP_FAILED, codes.CANNOT_START, message, "", fix)

    def explain(self, status: int, output: str = "") -> p.Failed | None:
        """The set-up error behind the rank's exit or abort, if there is one."""
        argv = self._argv
        self._stop_watching()
        if status:
            self.vendor = self.vendor or mpi.vendor_that_failed_init(output)
            if self.vendor and self._place.size > 1 and not self._uses_mpi and (fix := self._fix()):
                message = "MPI_Init could not join the other ranks"
                return p.Failed(v.SETUP_FAILED, codes.CANNOT_START, message, "", fix)
        if not argv or not 0 <= status < 128:
            return None
        # A script that failed may not have come as far as its program.
        named = programs.behind(argv, depth=0) if status else programs.behind(argv, surely=True)
        ran = {*self._first_seen, *map(os.path.realpath, named)}
        return self._pending or next(filter(None, map(self._presumed, sorted(ran))), None)

    def _stop_watching(self) -> None:
        self._argv = []
        self._timer.cancel()

    def _look(self, pid: int, since: float) -> None:
        with self._runtime.loop.only_watching():
            self._examine_all(pid, since)

    def _examine_all(self, pid: int, since: float) -> None:
        family = self._runtime.children.family(pid)
        maps = {process: procfs.read(process.pid, "maps") for process in family}
        if any("/libtorch" in text for text in maps.values()):  # which has a world of its own
            self._stop_watching()
            return
        # A script's workers import whatever it does, so only the topmost Python counts.
        workers = [process for process in family if _is_python(process)][1:]
        loaded = [each for each in family if "/libmpi" in maps[each] and each not in workers]
        self._is_suspicious = False
        for process in loaded:
            if failure := self._examine(process, maps[process]):
                self._stop_watching()
                self.report(failure)
                return
        loop = self._runtime.loop
        pause = min((loop.now - since) * _PAUSE_BY_AGE, _LONGEST_PAUSE)
        pause = max(pause / _CLOSER if self._is_suspicious else pause, _SHORTEST_PAUSE)
        self._timer = loop.later(pause, lambda: self._look(pid, since))

    def _examine(self, process: procfs.Process, maps: str) -> p.Failed | None:
        """The failure, if this process proves one already."""
        program, now = procfs.link(process.pid, "exe"), self._runtime.loop.now
        environ = procfs.environ_of(process.pid)  # its own, if a launcher stands between us
        is_initialised = linkage.is_initialised(process.pid, maps)
        # Read anew, since the dynamic linker may have been half way.
        libraries = linkage.mapped(procfs.read(process.pid, "maps"))
        if not (library := linkage.among(libraries)):
            return None
        age = now - self._first_seen.setdefault(program, now)
        if any(
            linkage.can_join(library.vendor, libraries, e) for e in (self._runtime.environ, environ)
        ):
            self._cleared.add(program)
            return None
        self._is_suspicious = True
        if is_initialised and _is_python(process):  # it may yet import torch
            self._pending = self._alone(program, library)
        elif is_initialised:
            return self._alone(program, library)
        elif age > _SLOWEST_INIT:
            self._cleared.add(program)
        return None

    def _presumed(self, program: str) -> p.Failed | None:
        """Of a program that ran, but was not seen for long enough."""
        if program in self._cleared or not linkage.calls_init(program):
            return None
        libraries = linkage.linked(program)
        library = linkage.among(libraries)
        if library and not linkage.can_join(library.vendor, libraries, self._runtime.environ):
            return self._alone(program, library)
        return None

    def _alone(self, program: str, library: mpi.Library) -> p.Failed:
        message = f"{os.path.basename(program)} cannot join the other ranks: each is a world of one"
        fix = mpi.mismatch(library.vendor, self._place.launcher, self._runtime.environ)
        fix = fix or f"Put the mpiexec of {library.vendor} on PATH."
        return p.Failed(
            v.SETUP_FAILED, codes.CANNOT_START, message, "", f"It uses {library.path}. {fix}"
        )

    def _fix(self) -> str:
        return mpi.mismatch(self.vendor, self._place.launcher, self._runtime.environ)


def _is_python(process: procfs.Process) -> bool:
    return os.path.basename(procfs.link(process.pid, "exe")).startswith("python")
