"""Looking now and then for ranks that the others keep waiting for. It only reports."""

from collections.abc import Mapping
from typing import Any

from rankguard_launcher.model.protocol import Joined
from rankguard_launcher.rules.hang.pace import Arrivals, Pace
from rankguard_launcher.rules.hang.stacks import Facts

_FIRST_PAUSE, _PAUSE, _RANKS_PER_SECOND = 4.0, 8.0, 32


class SlowRanks:
    def __init__(self, members: Mapping[int, Joined]) -> None:
        self._slow: list[dict[str, Any]] = []
        self._members = members
        self._pace, self._looks = Pace(), 0

    @property
    def pause(self) -> float:
        usual = _FIRST_PAUSE if self._looks < 3 else _PAUSE
        return max(usual, len(self._members) / _RANKS_PER_SECOND)

    def hear(self, facts: Facts, asked_at: float) -> list[dict[str, Any]]:
        self._looks += 1
        facts = {rank: known for rank, known in facts.items() if known.get("arrivals")}
        if len(facts) < len(self._members):
            return self._slow
        ahead = self._clocks_ahead(facts, asked_at)
        ranks, hosts = {}, {}
        for number, known in facts.items():
            member = self._members[number]
            for rank, (entries, starved) in known["arrivals"].items():
                entries = [(group, n, at - ahead[member.machine]) for group, n, at in entries]
                ranks[int(rank)], hosts[int(rank)] = Arrivals(entries, starved), member.host
        self._pace.look(ranks)
        slow = sorted(self._pace.slow.items())
        self._slow = [{"rank": rank, "host": hosts[rank], "ratio": ratio} for rank, ratio in slow]
        return self._slow

    def _clocks_ahead(self, facts: Facts, asked_at: float) -> dict[str, float]:
        """For each host, by the answer that was on its way for the shortest time, as NTP does."""
        trips = []
        for rank, known in facts.items():
            there, back = known["heard_at"] - asked_at, known["arrived_at"] - known["sent_at"]
            trips.append((there + back, self._members[rank].machine, (there - back) / 2))
        return {machine: ahead for _, machine, ahead in sorted(trips, reverse=True)}
