"""Looking now and then for ranks that the others keep waiting for. It only reports."""

import time
from functools import partial
from typing import Any

from rankguard_launcher.drivers.hub.plugin import HubPlugin, Json
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.hang.stacks import Facts

_MOST_RANKS = 4096
_FIRST_PAUSE, _PAUSE, _RANKS_PER_SECOND = 4.0, 8.0, 32


class SlowRanks(HubPlugin):
    _slow: list[dict[str, Any]] = []  # noqa: RUF012 (it is replaced, and never changed)

    def attempt_begins(self) -> None:
        self._members, self._slow = self.hub.run.attempt.roster.members, []
        self._has_begun = False

    def hear(self, rank: int, event: p.Message) -> None:
        """We look only once some rank has a process group."""
        if (
            isinstance(event, p.ProcessGroup)
            and not self._has_begun
            and len(self._members) <= _MOST_RANKS
        ):
            self._has_begun = True
            self.hub.loop.start(self._keep_looking())

    def status(self) -> Json:
        return {"slow_ranks": self._slow}

    async def _keep_looking(self) -> None:
        from rankguard_launcher.rules.hang.pace import Pace

        attempt, inquiries, pace = self.hub.run.attempt, self.hub.inquiries, Pace()
        heard, before, looks = attempt.stall.sources.heard, 0, 0
        while True:
            usual = _FIRST_PAUSE if looks < 3 else _PAUSE
            pause = max(usual, len(self._members) / _RANKS_PER_SECOND)
            if await self.hub.loop.until(
                lambda: attempt.work_is_over or attempt.stop.signum, pause
            ):
                return
            if heard[p.COLLECTIVES] > before:
                before, looks = heard[p.COLLECTIVES], looks + 1
                inquiries.survey(p.PACE, partial(self._conclude, pace, time.time()))

    def _conclude(self, pace: Any, asked_at: float, facts: Facts) -> None:
        from rankguard_launcher.rules.hang.pace import Arrivals

        facts = {rank: known for rank, known in facts.items() if known.get("arrivals")}
        if len(facts) < len(self._members):
            return
        ahead = self._clocks_ahead(facts, asked_at)
        ranks, hosts, supervisors = {}, {}, {}
        for number, known in facts.items():
            member = self._members[number]
            for rank, (entries, starved) in known["arrivals"].items():
                entries = [(group, n, at - ahead[member.machine]) for group, n, at in entries]
                ranks[int(rank)], hosts[int(rank)] = Arrivals(entries, starved), member.host
                supervisors[int(rank)] = number  # they differ under an inner torchrun
        pace.look(ranks)
        slow = sorted(pace.slow.items())
        found = [{"rank": rank, "host": hosts[rank], "ratio": ratio} for rank, ratio in slow]
        if found:
            self.hub.inquiries.survey(p.THROTTLING, partial(self._publish, found, supervisors))
        else:
            self._slow = []

    def _publish(self, slow: list[Json], supervisors: dict[int, int], facts: Facts) -> None:
        for entry in slow:
            if reason := facts.get(supervisors[entry["rank"]], {}).get("throttled"):
                entry["reason"] = reason
        self._slow = slow
        self.hub.record.note_slow_ranks(slow)

    def _clocks_ahead(self, facts: Facts, asked_at: float) -> dict[str, float]:
        """For each host, by the answer that was on its way for the shortest time, as NTP does."""
        trips = []
        for rank, known in facts.items():
            there, back = known["heard_at"] - asked_at, known["arrived_at"] - known["sent_at"]
            trips.append((there + back, self._members[rank].machine, (there - back) / 2))
        return {machine: ahead for _, machine, ahead in sorted(trips, reverse=True)}
