"""Looking for this rank's progress, by every source. The hub decides which of them counts."""

import contextlib
import os
from collections.abc import Callable
from operator import gt

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import OFF
from rankguard_launcher.observe.collectives import Collectives
from rankguard_launcher.observe.progress.output import Lines
from rankguard_launcher.rules.attempt.stall import SOONEST_LOOK, STEADY, sampling_interval
from rankguard_launcher.rules.ending.leftovers import BYTES
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.inflight import inspect
from rankguard_launcher.system.loop import Loop, Timer
from rankguard_launcher.system.procfs import Process


class Progress(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        loop, settings, collectives = rank.loop, rank.settings, rank.plugin(Collectives)
        self._loop, self._send = loop, rank.send
        self._activity, self._collectives = rank.activity, collectives
        self._lines: Lines | None = None
        self._of_lines = p.PATTERN if settings.progress_pattern else p.OUTPUT
        self._file = _StallFile(
            loop, None if rank.place.rank else settings.stall_file, self._report
        )
        self._counts = dict.fromkeys((p.HEARTBEATS, p.COLLECTIVES, self._of_lines), 0)
        self._advances = dict.fromkeys(self._counts, 0)
        self._advanced_at = dict.fromkeys(self._counts, loop.now)
        self._tells_step = bool(settings.metrics)
        self._saves = _Saves() if settings.learns_stall else None
        self._work = 0, False, 0
        self._printed: tuple[int, int, list[int]] = 0, 0, []  # collectives, lines and writes
        self._timer = Timer()
        self._pause = SOONEST_LOOK
        timeout = min(settings.stall_timeout, settings.stall_start_timeout or OFF)
        self._interval = sampling_interval(timeout)
        collectives.on_count = self._report

    async def started(self) -> None:
        rank = self.rank
        self._lines = Lines(self._loop, rank.settings, rank.output, rank.family, self._send)
        self._schedule()

    async def obey(self, order: p.Message) -> None:
        match order:
            case p.Phases(stall_timeout=timeout) if (
                sampling_interval(timeout or OFF) < self._interval
            ):
                self._interval = sampling_interval(timeout or OFF)  # often enough for that too
                self.look()
            case p.Survey(purpose=p.STATUS):
                self.look()

    def exited(self) -> None:
        if self.rank.settings.max_restarts or self._tells_step:
            self.look()  # to know how far this attempt got

    def ending(self) -> None:
        self._lines = None
        self._timer.cancel()

    async def facts(self, purpose: str, deadline: float) -> Facts:
        """For each source, its count, and the seconds since that last rose."""
        now, advanced_at = self._loop.now, self._advanced_at
        counts = {source: (n, now - advanced_at[source]) for source, n in self._counts.items()}
        return {"progress": counts} if purpose == p.STATUS else {}

    def look(self) -> None:
        if not self._lines:
            return
        self._pause *= 1.25
        self._schedule()
        with self._loop.only_watching():
            self._file.look()
            self._collectives.count()
            if self._of_lines == p.PATTERN or not self._counts[p.HEARTBEATS]:
                self._lines.look()
            if self._saves and self._saves.is_under_way(self.rank.family()):
                self._send(p.Progress(False, self._work[1]))
            self._report()
            self._look_at_main_threads()
            return
        self._send(p.Progress(False, self._work[1]))  # what we cannot see is no stall

    def _look_at_main_threads(self) -> None:
        """While there is no collective. A thread that only logs is no sign of work."""
        members, lines = self._collectives.members, self._counts[self._of_lines]
        writes = [member.main_thread_writes() for member in members]
        before, self._printed = self._printed, (self._collectives.total, lines, writes)
        is_between = members and before[0] == self._collectives.total and lines > before[1]
        if is_between and len(writes) == len(before[2]) and all(map(gt, writes, before[2])):
            self._send(p.Progress(False, self._work[1], p.MAIN_OUTPUT))

    def _schedule(self) -> None:
        self._timer.cancel()
        self._pause = min(self._pause, self._interval)
        self._timer = self._loop.later(self._pause, self.look)

    def _report(self) -> None:
        if not self._lines:
            return
        done, busy, moved = self._activity.work()
        before, self._work = self._work, (done + self._file.changes, busy, moved)
        if before != self._work:
            self._send(p.Progress(before[0] != self._work[0], busy))
        counts = self._activity.beats(), self._collectives.total, self._lines.count
        for source, count in zip(self._counts, counts, strict=True):
            if count != self._counts[source]:
                self._counts[source], self._advanced_at[source] = count, self._loop.now
                step = self._activity.highest_step() if self._tells_step else None
                self._send(p.Progress(True, busy, source, step))
                self._advances[source] += 1
                if self._advances[source] <= 2 * STEADY:  # to see soon whether it is steady
                    self._pause = SOONEST_LOOK
                    self._schedule()


class _Saves:
    """A rank that writes a checkpoint has a file that grows, and by more than a log would."""

    def __init__(self) -> None:
        self._written, self._positions = 0, set[tuple[str, int]]()

    def is_under_way(self, family: list[Process]) -> bool:
        before, self._written = self._written, sum(process.written() for process in family)
        if self._written < before + BYTES:
            return False
        known = self._positions
        self._positions = {at for process in inspect(family) for at in process.positions()}
        return bool(self._positions - known)


class _StallFile:
    def __init__(self, loop: Loop, path: str | None, on_read: Callable[[], object]) -> None:
        self.changes = 0
        self._path, self._reader = path, Background(loop)
        self._reader.on_idle = on_read
        self._state: object = None

    def look(self) -> None:
        if self._path and not self._reader.backlog:
            self._reader.do(self._read)

    def _read(self) -> None:
        """On a thread, since its file system may hang. Only opening makes NFS ask the server."""
        state: object = "missing"
        with contextlib.suppress(OSError):
            fd = os.open(self._path or "", os.O_RDONLY | os.O_NONBLOCK)
            stat = os.fstat(fd)
            os.close(fd)
            state = stat.st_ino, stat.st_size, stat.st_ctime_ns
        self.changes += self._state not in (None, state)
        self._state = state
