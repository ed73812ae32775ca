"""Where a job's time went. Each instant belongs to exactly one name, so the seconds add up."""

from collections import Counter, deque
from datetime import datetime, timezone
from typing import Any

MAX_NAMES = 200  # the time of further names counts as "other"
KEPT = 500  # stretches from the start of the job, and as many from its end


def timestamp(epoch: float) -> str:
    moment = datetime.fromtimestamp(epoch, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


class Timeline:
    """A phase is open while any rank has it open. Time goes to the one that opened last."""

    def __init__(self, now: float) -> None:
        self.omitted = 0
        self._seconds = dict.fromkeys(("startup", "other", "shutdown"), 0.0)
        self._now = now
        self._background, self._overrides = "startup", False
        self._by_rank: dict[int, list[str]] = {}
        self._holders: Counter[str] = Counter()
        self._open: dict[str, dict[str, Any]] = {}
        self._first: list[dict[str, Any]] = []
        self._last: deque[dict[str, Any]] = deque(maxlen=KEPT)

    def resume(self, record: dict[str, Any], now: float) -> None:
        """From an earlier hub's record. The time since that was written counts as other."""
        ended = {"finished_at": timestamp(now)}
        phases = [one if one["finished_at"] else one | ended for one in record["phases"]]
        self._first, self.omitted = phases[:KEPT], record["phases_omitted"]
        self._last.extend(phases[KEPT:])
        self._seconds |= record["seconds"]
        self._seconds["other"] += now - self._now - sum(self._seconds.values())
        self._now = now

    def set_background(self, now: float, name: str, overrides: bool = False) -> None:
        """Name the time outside phases or, with `overrides`, all time from now on."""
        self._advance(now)
        self._background, self._overrides = name, overrides

    def set_phases(self, now: float, rank: int, names: list[str]) -> None:
        self._advance(now)
        before, self._by_rank[rank] = self._by_rank.get(rank, []), names
        for name in names:
            self._holders[name] += 1
            if name not in self._open:
                self._open[name] = {"name": name, "started_at": timestamp(now), "finished_at": None}
                self.omitted += len(self._last) == KEPT
                (self._first if len(self._first) < KEPT else self._last).append(self._open[name])
        for name in before:
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                self._open.pop(name)["finished_at"] = timestamp(now)

    def close_phases(self, now: float) -> None:
        for rank in list(self._by_rank):
            self.set_phases(now, rank, [])

    def phases(self) -> list[dict[str, Any]]:
        return [dict(stretch) for stretch in (*self._first, *self._last)]

    def seconds(self, now: float) -> dict[str, float]:
        self._advance(now)
        names = sorted(self._seconds, key=lambda name: {"other": 1, "shutdown": 2}.get(name, 0))
        return {name: round(self._seconds[name], 3) for name in names}

    def _advance(self, now: float) -> None:
        name = self._background if self._overrides else next(reversed(self._open), self._background)
        if name not in self._seconds and len(self._seconds) >= MAX_NAMES + 3:
            name = "other"
        self._seconds[name] = self._seconds.get(name, 0.0) + now - self._now
        self._now = now
