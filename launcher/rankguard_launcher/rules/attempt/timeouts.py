"""A rank that times out in a collective or a store is a victim: some peer did not arrive.
So is one whose connection was closed by a peer that had finished its own work.

Nothing here ends a job, or changes its code. It only puts that peer in front of the causes.
"""

from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v

_SAME_TIMEOUT = 10.0  # ranks that fail this soon after the first have waited for the same peer


class Timeouts:
    def __init__(self) -> None:
        self._ranks: set[int] = set()  # whose latest failure was a timeout
        self._cut_off: set[int] = set()  # whose latest was a closed connection
        self._asked_at = -inf
        self._found: p.Diagnosed | None = None

    def note(self, rank: int, timed_out: bool, now: float, is_new: bool) -> bool:
        """True if the ranks are to be surveyed. `is_new` unless we have had this failure's hint."""
        is_known = rank in self._ranks and not is_new
        (self._ranks.add if timed_out else self._ranks.discard)(rank)
        if not timed_out or is_known or now < self._asked_at + _SAME_TIMEOUT:
            return False
        self._asked_at, self._found = now, None
        return True

    def note_cut_off(self, ranks: set[int], now: float) -> bool:
        """No peer has been found to have failed. True if the ranks are to be surveyed."""
        self._cut_off = ranks
        if now < self._asked_at + _SAME_TIMEOUT:
            return False
        self._asked_at, self._found = now, None
        return True

    def has_timed_out(self, rank: int | None) -> bool:
        return rank in self._ranks

    def hear(self, found: p.Diagnosed) -> None:
        self._found = found

    def take(self, first: p.Cause) -> p.Diagnosed | None:
        """What lies behind the job's first cause, if that is a timeout. It is given once."""
        was_left = first.rank in self._cut_off and self._found and self._found.has_left
        is_victim = first.rank in self._ranks or was_left
        if not is_victim or first.kind not in (v.TASK_FAILED, v.RANK_DIED):
            return None
        found, self._found = self._found, None
        return found
