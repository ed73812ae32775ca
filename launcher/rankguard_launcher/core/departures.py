"""Ranks that are on their way out, or have left, while others may still wait for them.

That a program is failing is a hint, which orders the blame. It ends the job only together with a
fact: supervisors see, from outside, that every rank waits and none can go on.
"""

import enum
from collections.abc import Collection
from math import inf
from typing import NamedTuple

from rankguard_launcher.protocol import AT_BARRIER, IDLE, IN_MPI, UNSEEN, Ended, Failing
from rankguard_launcher.settings import Settings

_BRIEFLY = 0.2  # for a rank that is entering MPI_Finalize to reach the launcher's barrier
_STEADILY = 3.0  # where the job might yet succeed
_REMEMBERED = 2.0  # a failure that its wrapper outlived may still bring peers down for this long
_BLOCKED = (AT_BARRIER, IN_MPI)


class Kind(enum.Enum):
    COMMAND = enum.auto()  # the process that we started is exiting with an error
    WRAPPED = enum.auto()  # the program behind it is, and the wrapper may handle that
    GUESSED = enum.auto()  # a Python without our hook has printed a traceback, and finalizes
    ABSENT = enum.auto()  # it exited 0, and never called MPI_Init
    UNFINALIZED = enum.auto()  # it exited 0, and never called MPI_Finalize


class Departure(NamedTuple):
    kind: Kind
    end: Ended
    since: float
    first: bool = False  # a roll call showed that no rank had died before it
    finalizes: bool = False  # it has come to the launcher's barrier, so its exit handlers are done
    over_at: float = inf  # when the failing process exited, and left its wrapper running


class Departures:
    def __init__(self, settings: Settings) -> None:
        self.by_rank: dict[int, Departure] = {}
        self._settings = settings
        self._waits: dict[int, str] = {}
        self._changed_at = 0.0

    def fail(self, rank: int, event: Failing, now: float) -> None:
        kind = Kind.COMMAND if event.own else Kind.WRAPPED if event.told else Kind.GUESSED
        end = Ended("rank", event.code, event.how, event.detail, gone=False, echo=event.echo)
        self.by_rank.pop(rank, None)
        self.by_rank[rank] = Departure(kind, end, now)

    def leave(self, rank: int, end: Ended, now: float) -> None:
        """The rank's command has exited 0, so whatever had failed in it was handled."""
        self.by_rank.pop(rank, None)
        if end.unfinalized or end.absent:
            kind = Kind.UNFINALIZED if end.unfinalized else Kind.ABSENT
            self.by_rank[rank] = Departure(kind, end, now)

    def outlive(self, rank: int, now: float) -> None:
        if rank in self.by_rank:
            self.by_rank[rank] = self.by_rank[rank]._replace(over_at=now)

    def mark_first(self, rank: int) -> None:
        if rank in self.by_rank:
            self.by_rank[rank] = self.by_rank[rank]._replace(first=True)

    def hear(self, rank: int, wait: str, now: float) -> None:
        was_blocked = self._waits.pop(rank, "") in _BLOCKED
        if wait == AT_BARRIER and rank in self.by_rank:
            self.by_rank[rank] = self.by_rank[rank]._replace(finalizes=True)
        if wait:
            self._waits[rank] = wait
        if not (was_blocked and wait in _BLOCKED):
            self._changed_at = now

    def forget_waits(self) -> None:
        self._waits.clear()

    def awaited(self, anyone_in_mpi: bool) -> list[int]:
        """The ranks for whose sake the others must be watched."""
        return [
            rank
            for rank, departure in self.by_rank.items()
            if departure.over_at == inf and (anyone_in_mpi or departure.kind is not Kind.ABSENT)
        ]

    def evidence(self, now: float, certain: bool) -> dict[int, Departure]:
        """The failures that bear on the blame; or only those that nothing can handle."""
        kinds = (Kind.COMMAND,) if certain else (Kind.COMMAND, Kind.WRAPPED)
        return {
            rank: departure
            for rank, departure in self.by_rank.items()
            if departure.kind in kinds and now < departure.over_at + _REMEMBERED
        }

    def stuck_at(self, rank: int, running: Collection[int], size: int) -> float:
        """When this departure ends the job, if nothing changes until then."""
        kind, _, since, _, finalizes, _ = self.by_rank[rank]
        own = self._waits.get(rank)
        all_wait = len(self._waits) >= len(running) and all(r in self._waits for r in running)
        waits = [self._waits[r] for r in running] if all_wait else []
        if waits.count(AT_BARRIER) == size:  # it is about to open
            waits = []
        briefly, steady = (max(since, self._changed_at) + wait for wait in (_BRIEFLY, _STEADILY))
        blocked = steady if waits and set(waits) <= set(_BLOCKED) else inf
        out_of_time = since + self._settings.stop_timeout
        match kind:
            case Kind.COMMAND if waits and UNSEEN not in waits and own in _BLOCKED:
                return min(briefly if own == AT_BARRIER else steady, out_of_time)
            case Kind.WRAPPED if finalizes or own == IN_MPI:
                return min(blocked, max(out_of_time, steady) if waits else inf)
            case Kind.COMMAND | Kind.WRAPPED:
                return out_of_time
            case Kind.GUESSED if own == AT_BARRIER:
                return blocked
            case Kind.ABSENT if set(waits) - {IDLE, UNSEEN}:
                return steady
            case Kind.UNFINALIZED if waits:
                return max(since + self._settings.shutdown_grace, briefly)
        return inf

    def waiting_in_mpi(self) -> list[int]:
        return [rank for rank, wait in self._waits.items() if wait in _BLOCKED]
