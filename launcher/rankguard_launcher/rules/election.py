"""How hosts that have lost their hub find it again, or choose the next.

A host takes part once its own ranks have ended. It asks the other voters how they stand, again and
again, until one of these holds:

    one of them is a hub, or knows of a later one     It joins that hub
    no better host answers, and a majority is ready   It becomes the hub
    the start-up timeout has passed                   It exits

The better of two hosts has the later JobState, or else comes first among the voters. Answers grow
stale, so two hosts can both become hubs. That does no harm: a hub starts nothing until a majority
is connected to it, and a host is connected to one hub at a time. run/voters.py has the hub's side.
"""

from collections.abc import Container, Sequence
from math import inf
from typing import Any

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.data import Data
from rankguard_launcher.model.settings import Settings

PAUSE, CALL_WAIT = 0.25, 2.0  # between two rounds of questions; and for one answer
AT_ONCE = 32  # voters that are asked together
_FRESH = 2 * CALL_WAIT + PAUSE
_REMEMBERED = 30.0  # a better host that has given up a moment before us has written the record


def is_majority(
    groups: Sequence[Sequence[str]], hosts: Container[str], gone: Container[str]
) -> bool:
    """Of each group, without those that have exited. Exactly half will do if it has the first."""
    for group in groups:
        votes = [voter in hosts for voter in group if voter not in gone]
        if votes and 2 * sum(votes) + votes[0] <= len(votes):
            return False
    return True


class Join(Data):
    address: Any


class Lead(Data):
    pass


class GiveUp(Data):
    must_record: bool  # for all we know the job is over, and no other host will say so


class Election:
    def __init__(
        self, settings: Settings, state: p.JobState, own: str, is_hub_gone: bool, now: float
    ) -> None:
        self.state, self.gone = state, {*state.gone, *[state.version[1]] * is_hub_gone}
        self.is_leaving = bool(state.run["is_over"])  # then it asks only who is to write the record
        self._own, self._limit = own, now + settings.startup_timeout
        order = dict.fromkeys(voter for group in state.voters for voter in group)
        self._places = {voter: place for place, voter in enumerate(order)}
        self._heard: dict[str, tuple[float, p.Standing]] = {}
        self._refusing: set[str] = set()
        self._hub: Any = None
        self._better: dict[str, float] = {}  # hosts that we leave the job to, and when each spoke
        self._staying_at = -inf

    @property
    def standing(self) -> p.Standing:
        ready = {"is_ready": not self.is_leaving, "is_leaving": self.is_leaving}
        return p.Standing(self._own, self.state.version, sorted(self.gone)).replace(**ready)

    @property
    def others(self) -> list[str]:
        """In the order in which they are asked. One that we take for gone may have only hung up."""
        return [one for one in self._places if one != self._own and self.state.addresses.get(one)]

    def hear(self, now: float, other: p.Standing) -> None:
        """An answer, or another's question."""
        self._heard[other.id] = now, other
        self._refusing.discard(other.id)
        staying = (voter for voter, (_, one) in self._heard.items() if not one.is_leaving)
        self.gone = (self.gone | {*other.gone}) - {self._own, *staying}
        if other.hub and other.version and other.version[0] > self.state.version[0] - other.is_hub:
            self._hub = other.hub
        if not other.is_leaving:
            self._staying_at = now
        if self._is_better(other) and (self.is_leaving or not other.is_leaving):
            self._better[other.id] = now
        else:  # if it is leaving, it leaves the job to us
            self._better.pop(other.id, None)

    @property
    def _better_at(self) -> float:
        return max(self._better.values(), default=-inf)

    def note_refusal(self, voter: str) -> None:
        self._refusing.add(voter)
        self._heard.pop(voter, None)

    @property
    def knows_hub(self) -> bool:
        return bool(self._hub)

    def has_heard_enough(self, now: float) -> bool:
        """For this round. Only the best host needs to ask everyone."""
        return self.knows_hub or now < self._better_at + _FRESH

    def outcome(self, now: float) -> Join | Lead | GiveUp | None:
        """After each round."""
        hub, self._hub = self._hub, None
        is_best = now > self._better_at + _REMEMBERED
        if self.is_leaving:
            return GiveUp(is_best and now > self._staying_at + _FRESH)
        if hub:
            return Join(hub)
        fresh = [other for at, other in self._heard.values() if now < at + _FRESH]
        ready = {self._own, *(other.id for other in fresh if other.is_ready)}
        has_rival = any(self._is_better(other) and not other.is_leaving for other in fresh)
        if not has_rival and is_majority(self.state.voters, ready, self.gone):
            return Lead()
        if now >= self._limit or self._refusing >= set(self.others):
            return GiveUp(is_best)
        return None

    def _is_better(self, other: p.Standing) -> bool:
        theirs, ours = (self._places.get(one, inf) for one in (other.id, self._own))
        return (other.version, -theirs) > (self.state.version, -ours)
