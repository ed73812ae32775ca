"""Whether processes that are being ended are still writing a save, and so are not to be killed.

Counting every write would not do: a rank that hangs may go on logging, and libraries wake their
own threads by writing. So a sign of a save is a file that grows, or a large amount of data.
"""

from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from rankguard_launcher.rules.ending.leftovers import BYTES, SETTLE
from rankguard_launcher.rules.ending.process import Process

_FIRST_LOOK, _PAUSE = 0.05, 0.25  # most ranks have gone before the first look
_WAKE_UP = 8  # bytes, in a write to an eventfd


class _Counts(NamedTuple):
    written: int
    writes: int
    positions: set[tuple[str, int]]


class Saves:
    def __init__(self, now: float, until: float) -> None:
        self.until = until
        self._look_at, self._sign_at = now + _FIRST_LOOK, -inf
        self._counts: dict[tuple[int, int], _Counts] = {}
        self._marks: dict[tuple[int, int], int] = {}  # the bytes written, at the latest sign

    def expect(self, now: float) -> None:
        """A save had begun before we looked."""
        self._sign_at = now

    def go_on(self, now: float) -> bool:
        return now < min(self._sign_at + SETTLE, self.until)

    def look(
        self, processes: Sequence[Process], in_exit_handlers: Collection[int], now: float
    ) -> None:
        if not self._look_at <= now < self.until:
            return
        self._look_at = now + _PAUSE
        for process in processes:
            is_syncing = process.state == "D" and self.go_on(now)
            if self._has_written(process, process.pid in in_exit_handlers) or is_syncing:
                self._sign_at = now

    def _has_written(self, process: Process, any_data_counts: bool) -> bool:
        counts = _Counts(process.written(), process.writes(), process.positions())
        before, self._counts[process.key] = self._counts.get(process.key, counts), counts
        if counts.written >= self._marks.setdefault(process.key, counts.written) + BYTES:
            self._marks[process.key] = counts.written
            return True
        has_data = counts.written - before.written > _WAKE_UP * (counts.writes - before.writes)
        return bool(counts.positions - before.positions) or (any_data_counts and has_data)
