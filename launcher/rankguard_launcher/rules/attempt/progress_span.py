"""Whether an attempt got anywhere, and from when to when."""

from rankguard_launcher.model.protocol import COLLECTIVES, OUTPUT

# A job that cannot start may still print, and meet its peers. These must be seen this often.
_LOOKS_NEEDED = {OUTPUT: 3, COLLECTIVES: 2}
_ONE_LOOK = 0.1  # seconds, in which several ranks may tell of the same moment


class ProgressSpan:
    def __init__(self) -> None:
        self._by_source: dict[str, tuple[float, float, int]] = {}  # first, last, and how many looks

    def note(self, now: float, source: str) -> None:
        first, last, looks = self._by_source.get(source, (now, now, 1))
        self._by_source[source] = first, now, looks + (now > last + _ONE_LOOK)

    @property
    def span(self) -> tuple[float, float] | None:
        """The first progress and the last, by the most telling source."""
        if not self._by_source:
            return None
        source = min(self._by_source, key=lambda each: _LOOKS_NEEDED.get(each, 1))
        first, last, looks = self._by_source[source]
        return (first, last) if looks >= _LOOKS_NEEDED.get(source, 1) else None
