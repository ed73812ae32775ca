"""Which ranks are slow, going by the time that each spends outside MPI.

A rank must be slow in nearly every stretch of a window, so a checkpoint makes none slow. A stretch
must hold several steps, whose length we do not know, so windows of several lengths are tried.
"""

from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple

from rankguard_launcher.rules.hang.pace import LATE, SHARE

_STRETCHES, _LOOKS_IN_A_STRETCH = 10, (1, 3, 9)
_SLOW = 1.3  # in the median. Uneven steps reach PyTorch's 1.2 by chance, in so few stretches
_NOTICEABLE = 0.05  # the share of a stretch by which a slow rank holds the others up, at least


class Sample(NamedTuple):
    """Each is a sum since MPI_Init, in seconds, except the last."""

    total: float
    inside: float
    calls: float
    own: float  # asleep, or on a processor outside MPI; so not in line for a processor
    since_poll: float


Look = Mapping[int, Sample]


class MpiPace:
    def __init__(self) -> None:
        self._looks: deque[Look] = deque(maxlen=_STRETCHES * max(_LOOKS_IN_A_STRETCH) + 1)

    def look(self, samples: Look) -> dict[int, float]:
        """Returns the slow ranks, each with its ratio."""
        self._looks.append(samples)
        for step in _LOOKS_IN_A_STRETCH:
            looks = list(self._looks)[::-step][: _STRETCHES + 1]
            if len(looks) > _STRETCHES and (slow := _slow_in(looks[::-1])):
                return slow
        return {}


def _slow_in(looks: list[Look]) -> dict[int, float]:
    stretches, slow = [_ratios(*pair) for pair in pairwise(looks)], {}
    for rank in set().union(*stretches):
        ratios = [stretch.get(rank, 1) for stretch in stretches]
        if sum(ratio > LATE for ratio in ratios) >= SHARE * len(ratios) and median(ratios) >= _SLOW:
            slow[rank] = round(median(ratios), 2)
    return slow


def _ratios(before: Look, after: Look) -> dict[int, float]:
    """Of the ranks that are late by the clock, how much more work of its own each has."""
    outside, own = {}, {}
    for rank, new in after.items():
        spent = Sample(*(b - a for a, b in zip(before[rank], new, strict=True)))
        # The time in which a rank polls is not counted as MPI's, though the rank may be waiting.
        if spent.calls > 0 and spent.total > 0 and new.since_poll > spent.total:
            outside[rank] = max(1 - spent.inside / spent.total, 1e-6)
            own[rank] = min(max(spent.own / spent.total, 1e-6), outside[rank])
    if len(outside) < max(2, len(after) / 2):
        return {}
    usual_outside, usual_own = median_low(outside.values()), median_low(own.values())
    late = (rank for rank in outside if outside[rank] > usual_outside + _NOTICEABLE)
    return {rank: own[rank] / usual_own for rank in late}
