"""The rules for a host's agent: it says once what several of its ranks have said.

It keeps the order in which events came. Each of its ranks has the rules in rank/.
"""

from math import inf

from rankguard_launcher.model import protocol as p

_GATHER_WAIT = 0.005
_OF_EVERY_RANK = (
    p.Ping,
    p.EnteredMpiInit,
    p.FinishedMpiInit,
    p.Ready,
    p.RollCallAnswer,
    p.StepFrozen,
    p.CleanedUp,
)


class Reports:
    def __init__(self) -> None:
        self.deadline = inf  # when `take` is due
        self._said: list[tuple[p.Message, list[int]]] = []

    def hear(self, now: float, rank: int, event: p.Message, ranks_here: int) -> None:
        if not self._said or self._said[-1][0] != event:
            self._said.append((event, []))
        ranks = self._said[-1][1]
        ranks.append(rank)
        more_to_come = isinstance(event, _OF_EVERY_RANK) and len(ranks) < ranks_here
        self.deadline = min(self.deadline, now + _GATHER_WAIT * more_to_come)

    def take(self) -> list[tuple[p.Message, list[int]]]:
        """Each event, with the ranks that it is from."""
        said, self._said, self.deadline = self._said, [], inf
        return said
