"""Whether an attempt got anywhere, and from when to when."""

from rankguard_launcher.model.protocol import COLLECTIVES, OUTPUT
from rankguard_launcher.rules.attempt.stall import STEADY

# A job that cannot start may still print, build its model and meet at a barrier. So these sources
# must be seen at this many moments.
_MOMENTS_NEEDED = {OUTPUT: 3, COLLECTIVES: STEADY}
_ONE_MOMENT = 0.1  # seconds, in which several ranks may tell of the same


class ProgressSpan:
    def __init__(self) -> None:
        self._first: dict[str, list[float]] = {}  # by source, as many moments as it needs
        self._last: dict[str, float] = {}

    def note(self, now: float, source: str) -> None:
        moments = self._first.setdefault(source, [now])
        is_new = now > self._last.get(source, now) + _ONE_MOMENT
        if is_new and len(moments) < _MOMENTS_NEEDED.get(source, 1):
            moments.append(now)
        self._last[source] = now

    @property
    def span(self) -> tuple[float, float] | None:
        """The first progress and the last, by the most telling source."""
        if not self._first:
            return None
        source = min(self._first, key=lambda each: (each == OUTPUT, each == COLLECTIVES))
        moments = self._first[source]
        if len(moments) < _MOMENTS_NEEDED.get(source, 1):
            return None
        # The first collectives may only have set the job up, so the one that proves it counts.
        return moments[-1 if source == COLLECTIVES else 0], self._last[source]
