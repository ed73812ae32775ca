"""Which hosts the next attempt runs on.

A bad host's place goes to a spare that has passed its check. With no spare the job shrinks, if it
may. Failing that, a bad host that can still be reached gets the same check, and a second chance.
A host whose GPUs or processes the last attempt still holds gets none.
An error that follows its rank to another host is the program's, and counts against neither host.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt.attempt import Attempt

_LOST = "was lost"
_FAULTS = {v.NODE_LOST: _LOST, v.PROBE_FAILED: "failed its probe"}
_TWICE = "was the first to fail twice in a row"
_UNUSABLE = "cannot be used"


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
        self._struck: dict[object, set[str]] = {}  # for each error, the hosts on which it came
        self.finding = ""  # on the latest error, if that follows its rank
        self.most_used = 0  # the size of the largest plan so far

    @property
    def bad(self) -> list[str]:
        """Those in the plan that have yet to be replaced."""
        return [host for host, _ in self.plan if host in self.excluded]

    @property
    def has_choice(self) -> bool:
        return len(self._pool) > len(self.plan) or bool(self._fewest)

    @property
    def suspects(self) -> dict[str, str]:
        """Those that are excluded, though they answer."""
        return {host: why for host, why in self.excluded.items() if host not in self._hopeless}

    @property
    def unusable(self) -> set[str]:
        return {host for host, why in self.excluded.items() if why.startswith(_UNUSABLE)}

    def can_lose_one(self, members: Iterable[p.Joined]) -> bool:
        """Whether a restart could do without one of these ranks' hosts."""
        used, usable = set(map(self._name, members)), set(self._pool) - self._hopeless
        usable -= self.unusable
        has_room = len(usable) > len(used) or 0 < self._fewest < len(used)
        return len(used) > 1 and used <= usable and has_room

    def adopt(self, plan: Mapping[str, int]) -> None:
        """Hosts that came by themselves. One that has returned has a mark after its name."""
        self.plan, self._pool = list(plan.items()), list(plan)
        self.most_used = max(self.most_used, len(plan))
        for name in plan:
            self.excluded.pop(name, None)
            first = name.partition("#")[0]
            if first in self._hopeless or self.excluded.get(first, "").startswith(_LOST):
                self.excluded.pop(first, None)

    def judge(self, attempt: Attempt, losses: Mapping[int, p.Lost]) -> None:
        """Once for each attempt that has failed."""
        if not (names := self._names(attempt)) and attempt.roster.members:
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
        self.finding = ""
        if self._exclude_for_hardware(attempt, names) and first.kind not in _FAULTS:
            blamed = None  # it may only have waited for the host that failed
        elif blamed and first.kind in _FAULTS:
            self.excluded[blamed] = f"{_FAULTS[first.kind]} ({first.message})"
        elif blamed and self._follows_rank(first, blamed):
            blamed = None
        elif blamed and blamed == self._last_blamed:
            self.excluded[blamed] = _TWICE
        self._last_blamed = blamed
        for rank, loss in losses.items():
            if loss.silent:
                self.give_up_on(names[rank], f"{_LOST} ({loss.message})")

    def exclude_unusable(self, attempt: Attempt) -> str:
        """Returns why no attempt can follow, if the launch line leaves us no choice of hosts."""
        names = self._names(attempt) if self.plan else {}
        for rank, why in attempt.unusable.items():
            if not names:
                return f"{attempt.roster.host(rank)} {_UNUSABLE} ({why}); there is no spare host"
            self.rule_out(names[rank], why)
        return ""

    def rule_out(self, host: str, why: str) -> None:
        self.excluded[host] = f"{_UNUSABLE} ({why})"

    def _exclude_for_hardware(self, attempt: Attempt, names: Mapping[int, str]) -> bool:
        for rank, event in (faults := attempt.findings.hardware_faults).items():
            self.excluded[names[rank]] = f"has a hardware fault: {event.device} {event.what}"
        return bool(faults)

    def _names(self, attempt: Attempt) -> dict[int, str]:
        """By rank. Empty if some rank's host is not one that we can choose."""
        names = {rank: self._name(one) for rank, one in sorted(attempt.roster.members.items())}
        return names if set(names.values()) <= set(self._pool) else {}

    def _follows_rank(self, cause: p.Cause, host: str) -> bool:
        hosts = self._struck.setdefault(v.error_of(cause.kind, cause.rank, cause.message), set())
        hosts.add(host)
        if len(hosts) == 1:
            return False
        for cleared in [one for one in hosts if self.excluded.get(one) == _TWICE]:
            del self.excluded[cleared]
        where = f"This error has followed rank {cause.rank} over {text.some(sorted(hosts))}"
        self.finding = f"{where}, so look for it in the program or its data, and not in a host."
        return True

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
        ruled_out = self._hopeless | self.unusable
        doubtful = (host for host in (*self.bad, *self.excluded) if host not in ruled_out)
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
