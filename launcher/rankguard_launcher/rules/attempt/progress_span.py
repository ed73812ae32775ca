"""Whether an attempt got anywhere, and from when to when."""

from rankguard_launcher.model.protocol import COLLECTIVES, OUTPUT
from rankguard_launcher.rules.attempt.stall import STEADY

# A job that cannot start may still print, build its model and meet at a barrier. So one rank must
# show these sources at this many moments. Ranks that each tell of the same step do not add up.
_MOMENTS_NEEDED = {OUTPUT: 3, COLLECTIVES: STEADY}
_ONE_MOMENT = 0.1  # seconds


class ProgressSpan:
    def __init__(self) -> None:
        self._moments: dict[str, dict[int, list[float]]] = {}  # by source and rank, until proven
        self._first: dict[str, float] = {}
        self._last: dict[str, float] = {}

    def note(self, now: float, source: str, rank: int) -> None:
        self._last[source] = now
        if source in self._first:
            return
        moments = self._moments.setdefault(source, {}).setdefault(rank, [now])
        if now > moments[-1] + _ONE_MOMENT:
            moments.append(now)
        if len(moments) >= _MOMENTS_NEEDED.get(source, 1):
            # The first collectives may only have set the job up, so the one that proves it counts.
            self._first[source] = moments[-1 if source == COLLECTIVES else 0]
            del self._moments[source]

    @property
    def span(self) -> tuple[float, float] | None:
        """The first progress and the last, by the most telling source."""
        source = min(self._last, key=lambda each: (each == OUTPUT, each == COLLECTIVES), default="")
        return (self._first[source], self._last[source]) if source in self._first else None
