"""Ranks that are on their way out, or have left, while others may still wait for them.

That a program is failing is a hint, which orders the blame. It ends the job only together with a
fact: supervisors see, from outside, that every rank waits and none can go on.
"""

import enum
from math import inf

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import AT_BARRIER, IDLE, IN_MPI, UNSEEN, Ended, Failing
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.attempt.roster import Roster

_BRIEFLY = 0.2  # for a rank that is entering MPI_Finalize to reach the launcher's barrier
_STEADILY = 3.0  # where the job might yet succeed
_LONGEST_CALL = 10.0  # a rank may be at work in one call of MPI's for this long
_REMEMBERED = 2.0  # a failure that its wrapper outlived may still bring peers down for this long
_BLOCKED = (AT_BARRIER, IN_MPI)


class Kind(enum.Enum):
    COMMAND = enum.auto()  # the process that we started is exiting with an error
    WRAPPED = enum.auto()  # the program behind it is, and the wrapper may handle that
    GUESSED = enum.auto()  # a Python without our hook has printed a traceback, and finalizes
    ABSENT = enum.auto()  # it exited 0, and never called MPI_Init
    UNFINALIZED = enum.auto()  # it exited 0, and never called MPI_Finalize


class Departure(Data):
    kind: Kind
    end: Ended
    since: float
    first: bool = False  # a roll call showed that no rank had died before it
    finalizes: bool = False  # it has come to the launcher's barrier, so its exit handlers are done
    over_at: float = inf  # when the failing process exited, and left its wrapper running


class Departures:
    def __init__(self, settings: Settings) -> None:
        self.by_rank: dict[int, Departure] = {}
        self.are_watched = False
        self.say_at: float = inf  # when the user hears why a failed job has yet to end
        self._settings = settings
        self._silent_kinds: set[Kind] = set()
        self._waits: dict[int, str] = {}
        self._changed_at = 0.0

    def fail(self, rank: int, event: Failing, now: float) -> None:
        kind = Kind.COMMAND if event.own else Kind.WRAPPED if event.told else Kind.GUESSED
        end = Ended("rank", event.code, event.how, event.detail, gone=False, by_peer=event.by_peer)
        end = end.replace(timed_out=event.timed_out)
        if not self.is_certain(rank):
            self.by_rank.pop(rank, None)
            self.by_rank[rank] = Departure(kind, end, now)

    def is_certain(self, rank: int) -> bool:
        """The command itself is failing, so no word about a program behind it matters."""
        return rank in self.by_rank and self.by_rank[rank].kind is Kind.COMMAND

    def leave(self, rank: int, end: Ended, now: float) -> None:
        """The rank's command has exited 0, so whatever had failed in it was handled."""
        self._changed_at = now  # those who waited for it may be free, and have yet to say so
        self.by_rank.pop(rank, None)
        kind = Kind.UNFINALIZED if end.unfinalized else Kind.ABSENT if end.absent else None
        if kind and not self._settings.serve and kind not in self._silent_kinds:
            self._silent_kinds.add(kind)  # one of a kind is enough
            self.by_rank[rank] = Departure(kind, end, now)

    def forget(self, rank: int) -> None:
        self.by_rank.pop(rank, None)

    def outlive(self, rank: int, now: float) -> None:
        if rank in self.by_rank:
            self.by_rank[rank] = self.by_rank[rank].replace(over_at=now)

    def mark_first(self, rank: int) -> None:
        if rank in self.by_rank:
            self.by_rank[rank] = self.by_rank[rank].replace(first=True)

    def hear(self, rank: int, wait: str, now: float) -> None:
        was_blocked = self._waits.pop(rank, "") in _BLOCKED
        if wait == AT_BARRIER and rank in self.by_rank:
            self.by_rank[rank] = self.by_rank[rank].replace(finalizes=True)
        if wait:
            self._waits[rank] = wait
        if not (was_blocked and wait in _BLOCKED):
            self._changed_at = now

    def toggle_watch(self) -> bool:
        self._waits.clear()
        self.are_watched = not self.are_watched
        return self.are_watched

    def awaited(self, anyone_in_mpi: bool) -> list[int]:
        """The ranks for whose sake the others must be watched."""
        return [
            rank
            for rank, departure in self.by_rank.items()
            if departure.over_at == inf and (anyone_in_mpi or departure.kind is not Kind.ABSENT)
        ]

    def bears_on_blame(self, rank: int, now: float) -> bool:
        departure = self.by_rank.get(rank)
        is_told = departure and departure.kind in (Kind.COMMAND, Kind.WRAPPED)
        return bool(departure and is_told and now < departure.over_at + _REMEMBERED)

    def evidence(self, now: float, certain: bool) -> dict[int, Departure]:
        """The failures that bear on the blame; or only those that nothing can handle."""
        return {
            rank: departure
            for rank, departure in self.by_rank.items()
            if self.bears_on_blame(rank, now) and (departure.kind is Kind.COMMAND or not certain)
        }

    def first_stuck(self, ranks: list[int], roster: Roster) -> tuple[float, int]:
        """When one of these departures ends the job, if nothing changes until then, and whose."""
        waits = [self._waits.get(rank, "") for rank in roster.running]
        is_opening = waits.count(AT_BARRIER) == roster.size
        kinds = set() if "" in waits or is_opening else set(waits)
        return min(((self._stuck_at(rank, kinds), rank) for rank in ranks), key=lambda p: p[0])

    def _stuck_at(self, rank: int, waits: set[str]) -> float:
        """`waits` are the ways in which the ranks wait, or none if any can go on."""
        departure, own = self.by_rank[rank], self._waits.get(rank)
        since = departure.since
        briefly, steady = (max(since, self._changed_at) + wait for wait in (_BRIEFLY, _STEADILY))
        surely = max(since, self._changed_at) + _LONGEST_CALL if IN_MPI in waits else steady
        blocked = surely if waits and waits <= set(_BLOCKED) else inf
        out_of_time = since + self._settings.stop_timeout
        match departure.kind:
            case Kind.COMMAND if waits and UNSEEN not in waits and own in _BLOCKED:
                return min(briefly if own == AT_BARRIER else steady, out_of_time)
            case Kind.WRAPPED if departure.finalizes or own == IN_MPI:
                return min(blocked, max(out_of_time, surely) if waits else inf)
            case Kind.COMMAND | Kind.WRAPPED:
                return out_of_time
            case Kind.GUESSED if own == AT_BARRIER:
                return blocked
            case Kind.ABSENT if waits - {IDLE, UNSEEN}:
                return steady
            case Kind.UNFINALIZED if waits:
                return max(since + self._settings.shutdown_grace, briefly)
        return inf

    def all_blocked_at(self, roster: Roster) -> float:
        """When every rank that runs will have been blocked for a while, if nothing changes."""
        are_blocked = all(self._waits.get(rank) in _BLOCKED for rank in roster.running)
        return self._changed_at + _STEADILY if are_blocked else inf

    def waiting_in_mpi(self) -> list[int]:
        return [rank for rank, wait in self._waits.items() if wait in _BLOCKED]
