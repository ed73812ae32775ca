"""Which hosts the next attempt runs on.

A bad host's place goes to a spare that has passed its check. With no spare the job shrinks, if it
may. Failing that, a bad host that can still be reached gets the same check, and a second chance.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt.attempt import Attempt

_FAULTS = {v.NODE_LOST: "was lost", v.PROBE_FAILED: "failed its probe"}


class Hosts:
    def __init__(self, pool: Sequence[str], fewest: int) -> None:
        """`pool` has all that the launcher may use, by its names for them."""
        self.plan: list[tuple[str, int]] = []  # the hosts, each with its number of ranks
        self.excluded: dict[str, str] = {}  # and why
        self.has_changed = self.has_shrunk = False  # since the first attempt
        self._pool, self._fewest = pool, fewest
        self._by_short_name = {name.partition(".")[0]: name for name in pool}
        self._hopeless: set[str] = set()
        self._last_blamed: str | None = None

    @property
    def bad(self) -> list[str]:
        """Those in the plan that have yet to be replaced."""
        return [host for host, _ in self.plan if host in self.excluded]

    @property
    def has_choice(self) -> bool:
        return len(self._pool) > len(self.plan) or bool(self._fewest)

    def adopt(self, plan: Mapping[str, int]) -> None:
        """Hosts that came by themselves. One that has returned has a mark after its name."""
        self.plan, self._pool = list(plan.items()), list(plan)
        for name in plan:
            self.excluded.pop(name, None)
            if (first := name.partition("#")[0]) in self._hopeless:
                self.excluded.pop(first, None)

    def judge(self, attempt: Attempt, losses: Mapping[int, p.Lost]) -> None:
        """Once for each attempt that has failed."""
        names = {
            rank: self._name(member) for rank, member in sorted(attempt.roster.members.items())
        }
        if not set(names.values()) <= set(self._pool):
            return
        if attempt.roster.all_joined:
            self.plan = list(Counter(names.values()).items())
        elif not self.plan:  # we do not know how many hosts the launch line takes
            return
        elif attempt.findings.has(v.DEADLINE):
            for host in dict(self.plan).keys() - names.values():
                self.give_up_on(host, "did not connect")
        first = attempt.findings.causes[0]
        blamed = None if first.rank is None else names.get(first.rank)
        if blamed and first.kind in _FAULTS:
            self.excluded[blamed] = f"{_FAULTS[first.kind]} ({first.message})"
        elif blamed and blamed == self._last_blamed:
            self.excluded[blamed] = "was the first cause twice running"
        self._last_blamed = blamed
        for rank, loss in losses.items():
            if loss.silent:
                self.give_up_on(names[rank], f"was lost ({loss.message})")

    def give_up_on(self, host: str, why: str) -> None:
        self.excluded[host] = why
        self._hopeless.add(host)

    def candidate(self) -> str | None:
        """The next host to check. None once the plan is as good as it will be."""
        if not self.bad:
            return None
        taken = {*dict(self.plan), *self.excluded}
        if spare := next((host for host in self._pool if host not in taken), None):
            return spare
        doubtful = (host for host in (*self.bad, *self.excluded) if host not in self._hopeless)
        return None if self._may_shrink else next(doubtful, None)

    def take(self, host: str) -> str:
        """It has passed its check. Returns the one whose place it has."""
        bad = host if host in self.bad else self.bad[0]
        self.plan = [(host if each == bad else each, ranks) for each, ranks in self.plan]
        self.excluded.pop(host, None)
        self.has_changed |= host != bad
        return bad

    def shrink(self) -> bool:
        if not self._may_shrink:
            return False
        self.plan = [(host, ranks) for host, ranks in self.plan if host not in self.excluded]
        self.has_changed = self.has_shrunk = True
        return True

    @property
    def _may_shrink(self) -> bool:
        return 0 < self._fewest <= len(self.plan) - len(self.bad)

    def _name(self, member: p.Joined) -> str:
        exact = (name for name in (member.node, member.host) if name in self._pool)
        return next(exact, "") or self._by_short_name.get(member.host.partition(".")[0], "")
