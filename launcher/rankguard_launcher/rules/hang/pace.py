"""Which ranks the others keep waiting for, going by when each entered each collective.

A rank waits from entering a collective until the last of its group has, unless it had gone on to
the next by then. The rest of the time is its own, less what it spent in line for a processor. Time
is cut into stretches, and a slow rank must be slow in nearly all, so a checkpoint makes none.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from math import inf
from statistics import median

from rankguard_launcher.model.data import Data

_STRETCH, _STRETCHES_IN_A_LOOK = 0.5, 8  # its seconds, unless a look would then have too few
_FEWEST_STRETCHES, SHARE = 16, 0.9
LATE, _SLOW = 1.1, 1.2  # in that share of them; and in the median
_NOTICEABLE = 0.003  # seconds of waiting at one collective
_Key = tuple[str, int]  # a group, and the number of a collective in it


class Arrivals(Data):
    entries: list[tuple[str, int, float]]  # the group, the number and the time; the oldest first
    starved: float  # the share of the time that it was ready to run, and had no processor


class Pace:
    def __init__(self) -> None:
        self.slow: dict[int, float] = {}  # each with its ratio, as of the latest look
        self._since = -inf
        self._looks: deque[list[dict[int, float]]] = deque(maxlen=_FEWEST_STRETCHES)

    def look(self, ranks: Mapping[int, Arrivals]) -> None:
        """Times are by one clock."""
        if stretches := list(self._stretches(ranks)):
            self._looks.append(stretches)
        window: list[dict[int, float]] = []
        for number, look in enumerate(reversed(self._looks)):
            if number < 2 or len(window) < _FEWEST_STRETCHES:
                window += look
        self.slow = {}
        for rank in ranks if len(self._looks) > 1 and len(window) >= _FEWEST_STRETCHES else ():
            ratios = [stretch.get(rank, 1) for stretch in window]
            is_steady = sum(ratio > LATE for ratio in ratios) >= SHARE * len(ratios)
            if is_steady and median(ratios) >= _SLOW:
                self.slow[rank] = round(median(ratios), 2)

    def _stretches(self, ranks: Mapping[int, Arrivals]) -> Iterator[dict[int, float]]:
        """For each, the ratio of every rank that was waited for in it."""
        if len(ranks) < 2 or not all(rank.entries for rank in ranks.values()):
            return
        opened: dict[_Key, float] = defaultdict(float)
        for arrivals in ranks.values():
            for group, number, at in arrivals.entries:
                opened[group, number] = max(opened[group, number], at)
        # Outside these bounds, some rank's entries are missing.
        first = max(self._since, *(rank.entries[0][2] for rank in ranks.values()))
        last = min(rank.entries[-1][2] for rank in ranks.values())
        moments = sorted(at for at in opened.values() if first <= at < last)
        waits = {number: deque(_waits(rank, opened)) for number, rank in ranks.items()}
        length, begun = min(_STRETCH, (last - first) / _STRETCHES_IN_A_LOOK), 0
        for index, end in enumerate(moments):
            if index >= begun + 2 and end >= moments[begun] + length > moments[begun]:
                yield _ratios(ranks, waits, moments[begun], end)
                begun, self._since = index, end


def _waits(rank: Arrivals, opened: Mapping[_Key, float]) -> Iterator[tuple[float, float]]:
    for (group, number, at), (*_, then) in zip(rank.entries, rank.entries[1:], strict=False):
        if at < opened[group, number] <= then:
            yield at, opened[group, number]


def _ratios(
    ranks: Mapping[int, Arrivals],
    waits: Mapping[int, deque[tuple[float, float]]],
    start: float,
    end: float,
) -> dict[int, float]:
    """It uses up the waits that have ended."""
    busy, own, longest = {}, {}, 0.0
    for rank, queue in waits.items():
        spans = [0.0]
        while queue and queue[0][0] < end:
            began, ended = queue[0]
            spans.append(max(min(ended, end) - max(began, start), 0))
            if ended > end:
                break
            queue.popleft()
        busy[rank], longest = end - start - sum(spans), max(longest, *spans)
        own[rank] = max(busy[rank] - ranks[rank].starved * (end - start), busy[rank] / 10, 1e-6)
    usual_busy, usual = (sorted(each.values())[(len(ranks) - 1) // 2] for each in (busy, own))
    awaited = (rank for rank in ranks if longest > _NOTICEABLE and busy[rank] > usual_busy * 1.05)
    return {rank: own[rank] / usual for rank in awaited}
