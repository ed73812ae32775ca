"""Whether this rank only waits, as seen from outside. We look only once a rank has left or failed.

An MPI library waits by spinning, so a busy processor proves nothing: what counts is where.
"""

import os
import re
from collections import deque
from collections.abc import Callable

from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model.protocol import AT_BARRIER, IDLE, IN_MPI, UNSEEN
from rankguard_launcher.system import procfs, spin
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

_MPI = (
    r"lib(mpi|open-pal|open-rte|pmi|uc[cmpst]|fabric|psm|hcoll|event|ibverbs|mlx)|mca_"
    r"|lib.*-fi\.so"  # libfabric's providers, which Intel MPI has as libraries of their own
)
_LOOKS, _HITS = 6, 4  # this many looks in a row, none of them surely elsewhere
_FAST, _SLOW = 0.01, 0.25
_IDLE_FOR, _IDLE_SHARE = 10.0, 0.02


class Waiting:
    def __init__(
        self,
        runtime: Runtime,
        pid: int,
        world: World,
        on_change: Callable[[str], object],
        asks: bool = False,
    ) -> None:
        """With `asks`, a Python rank is in MPI only if it does not come back when asked."""
        self.state = ""
        self._asks = asks
        self._spinner: Process | None = None  # a process whose main thread was seen in MPI
        self.looks = 0  # in a row, at none of which a process was stopped
        self._runtime, self._pid, self._world, self._on_change = runtime, pid, world, on_change
        self._hits: deque[bool] = deque(maxlen=_LOOKS)
        self._denied = self._stopped = False
        self._moved = 0
        self._code: dict[int, list[tuple[int, int, str]]] = {}
        self._started = self._active_at = runtime.loop.now
        self._seconds = 0.0  # of processor time, at `_active_at`
        self._timer: Timer = runtime.loop.later(0, self._look)

    def stop(self) -> None:
        self._stopped = True
        self._timer.cancel()

    def _look(self) -> None:
        with self._runtime.loop.only_watching():
            self._sample()

    def _sample(self) -> None:
        family, now = self._runtime.children.family(self._pid), self._runtime.loop.now
        moved, seconds = sum(p.written() for p in family), sum(p.seconds() for p in family)
        if moved != self._moved:  # MPI may be writing a file
            self._hits.clear()
        if moved != self._moved or abs(seconds - self._seconds) > _IDLE_FOR * _IDLE_SHARE:
            self._active_at, self._seconds, self._moved = now, seconds, moved
        self._denied = False
        self.looks = 0 if any(process.state == "T" for process in family) else self.looks + 1
        self._examine([] if self._world.at_barrier else self._spinning(family), found=False)

    def _spinning(self, family: list[Process]) -> list[tuple[int, int]]:
        """The running threads of those processes that have loaded MPI."""
        threads = []
        known = self._code if self._hits else {}
        self._code = {}
        for process in family:
            tids = map(int, procfs.entries(process.pid, "task"))
            running = [tid for tid in tids if (thread := procfs.find(tid)) and thread.state == "R"]
            if running:
                code = self._code[process.pid] = known.get(process.pid) or spin.libraries(
                    process.pid
                )
                if any(name.startswith("libmpi") for _, _, name in code):
                    threads += [(process.pid, tid) for tid in running]
        return threads

    def _examine(self, threads: list[tuple[int, int]], found: bool) -> None:
        def located(library: str, is_guess: bool) -> None:
            in_mpi = bool(re.match(_MPI, library))
            if in_mpi and tid == pid:
                self._spinner = procfs.find(pid)
            if in_mpi or is_guess:
                self._examine(threads[1:], found or in_mpi)
            else:
                self._hits.clear()
                self._conclude()

        if not threads:
            self._hits.append(found)
            self._conclude()
            return
        pid, tid = threads[0]
        if self._stopped or not spin.locate(self._runtime.children, tid, self._code[pid], located):
            self._denied = os.path.exists(f"/proc/{tid}")
            self._hits.clear()
            self._conclude()

    def _comes_back(self) -> bool:
        spinner, now = self._spinner, self._runtime.loop.now
        return bool(self._asks and spinner and not self._world.returns.has_stayed(spinner, now))

    def _conclude(self) -> None:
        if self._stopped:
            return
        now, hits = self._runtime.loop.now, sum(self._hits)
        if self._world.at_barrier:
            state = AT_BARRIER
        elif hits >= (1 if self.state == IN_MPI else _HITS):
            state = "" if self._comes_back() else IN_MPI
        elif self._denied:
            state = UNSEEN
        else:
            state = IDLE if now > self._active_at + _IDLE_FOR else ""
        is_hot = (
            hits and state != IN_MPI and not self._world.returns.longest
        ) or now < self._started + 1
        pause = _FAST if is_hot else 5 * _FAST if hits else _SLOW
        self._timer = self._runtime.loop.later(pause, self._look)
        if state != self.state:
            self.state = state
            self._on_change(state)
