"""Telling a new signal from a copy of one that was sent to several processes at once."""

from collections import Counter
from math import inf

SAME_SIGNAL = 2.0  # seconds within which all the copies of one signal arrive


class Repeats:
    """A signal was sent as many times as any one receiver got it."""

    def __init__(self) -> None:
        self._counts: dict[int, Counter[object]] = {}  # by signal, and then by receiver
        self._most: dict[int, int] = {}
        self._came_at: dict[int, float] = {}

    def is_new(self, signum: int, receiver: object, now: float) -> bool:
        if now > self._came_at.get(signum, -inf) + SAME_SIGNAL:
            self._counts[signum], self._most[signum] = Counter(), 0
        self._came_at[signum] = now
        self._counts[signum][receiver] += 1
        is_new = self._counts[signum][receiver] > self._most[signum]
        self._most[signum] += is_new
        return is_new
