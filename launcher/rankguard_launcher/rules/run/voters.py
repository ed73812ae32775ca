"""The hub's side of ../election.py: which hosts have a vote, and what each has been told.

The voters are the hosts that are connected. If they changed in one step, the old voters and the
new could each have a majority. So there is a step between, in which both groups must have one, and
each step waits until a majority has noted the last.
"""

from collections.abc import Collection, Mapping
from typing import Any

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.election import is_majority


class Voters:
    def __init__(
        self, own: str, last: p.JobState | None = None, gone: Collection[str] = ()
    ) -> None:
        """`last` is the state that the last hub left, if there was one."""
        self.state, self.gone = last, set(gone)
        self.at_work = set(last.at_work if last else ())
        # Those whose ranks the last hub had started, and that have not come to this one.
        self.missing = self.at_work - self.gone - {last.version[1] if last else "", own}
        self._own, self._term = own, last.version[0] + 1 if last else 0
        self._count = self._changed_at = self._over_at = 0  # a version, and two earlier ones
        self._noted: dict[str, int] = {}  # by each host

    def has_majority(self, hosts: Collection[str]) -> bool:
        return not self.state or is_majority(self.state.voters, hosts, self.gone)

    @property
    def is_end_agreed(self) -> bool:
        return bool(self._over_at) and self._is_noted(self._over_at)

    def arrive(self, host: str) -> None:
        for some in (self.gone, self.missing, self.at_work):
            some.discard(host)

    def note(self, host: str, version: list[Any]) -> None:
        self._noted[host] = version[2]

    def update(self, hosts: Mapping[str, Any], run: dict[str, Any]) -> None:
        """`hosts` has the address of each that is connected, this one first."""
        old = self.state
        groups = old.voters if old else [list(hosts)]
        if old and self._count and self._is_noted(self._changed_at):
            if len(groups) > 1:
                groups = groups[1:]
            elif groups[0] != list(hosts):
                groups = [groups[0], list(hosts)]
        voters = {voter for group in groups for voter in group}
        known = {**(old.addresses if old else {}), **hosts}
        self.gone &= voters | self.at_work
        addresses = {voter: known[voter] for voter in known if voter in voters}
        state = p.JobState([], groups, sorted(self.gone), sorted(self.at_work), addresses, run)
        if not (old and self._count) or state != old.replace(version=[]):
            self._count += 1
            self._noted[self._own] = self._count
            if not (old and self._changed_at) or groups != old.voters:
                self._changed_at = self._count
            self._over_at = (self._over_at or self._count) * run["is_over"]
            self.state = state.replace(version=[self._term, self._own, self._count])

    def _is_noted(self, count: int) -> bool:
        return self.has_majority([host for host, noted in self._noted.items() if noted >= count])
