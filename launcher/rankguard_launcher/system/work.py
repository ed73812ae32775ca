"""Seeing from outside that some processes are at work."""

from rankguard_launcher.system.procfs import Process

_BUSY_SHARE = 0.03  # of a processor. A process that only polls uses less
_SHORTEST_SPAN = 0.5  # in less, one tick of the kernel's clock would be that share


class Work:
    """Whether some processes have computed, read or written, or are others, since the last look."""

    def __init__(self) -> None:
        self._moved: dict[tuple[int, int], int] | None = None
        self._seconds = self._looked_at = 0.0

    def is_new(self, processes: list[Process], now: float) -> bool:
        moved = {process.key: process.moved() for process in processes}
        seconds = sum(process.seconds() for process in processes)
        is_busy = seconds - self._seconds > _BUSY_SHARE * max(now - self._looked_at, _SHORTEST_SPAN)
        is_new = self._moved is not None and (is_busy or moved != self._moved)
        self._moved, self._seconds, self._looked_at = moved, seconds, now
        return is_new
