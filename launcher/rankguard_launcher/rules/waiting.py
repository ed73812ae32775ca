"""Whether a rank only waits, going by one look after another at its processes.

An MPI library waits by spinning, so a busy processor proves nothing: what counts is where. And a
rank that makes one long call after another is in the library at every look. But Python runs a
signal's handler only between calls, so a Python rank can be asked whether it ever comes back.
"""

import enum
from collections import deque
from math import inf

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import AT_BARRIER, IDLE, IN_MPI, UNSEEN

STUCK_FOR = 2.0  # an exit handler may pass through MPI, but not stay there while its peers end
_LOOKS, _HITS = 6, 4  # this many looks in a row, none of them surely elsewhere
_FAST, _SLOW = 0.01, 0.25
_IDLE_FOR, _IDLE_SHARE = 10.0, 0.02
_PATIENCE = 10  # times the longest that an answer has taken


class Seen(enum.Enum):
    """Where the running threads were, of those processes that have loaded MPI."""

    IN_MPI = enum.auto()
    ELSEWHERE = enum.auto()
    NOWHERE = enum.auto()  # none ran, or we cannot tell who had called the C library
    DENIED = enum.auto()  # the kernel does not let us look


class Look(Data):
    seen: Seen
    at_barrier: bool  # of its launcher
    written: int = 0
    seconds: float = 0  # of processor time
    is_stopped: bool = False
    can_be_asked: bool = False


class Answers:
    """How long a Python rank has taken to come back from MPI. It lasts for the attempt."""

    def __init__(self) -> None:
        self.longest = 0.0
        self.asked_at: float | None = None

    def hear(self, now: float) -> None:
        if self.asked_at is not None:
            self.longest, self.asked_at = max(self.longest, now - self.asked_at, 0.1), None


class Waiting:
    def __init__(self, answers: Answers, now: float) -> None:
        self.state = ""  # empty while it works
        self.looks = 0  # in a row, at none of which a process was stopped
        self.has_been_elsewhere = False
        self.pause = 0.0  # until the next look
        self.stuck_at = inf  # from then on, it has no use for its time to exit or to save
        self._answers, self._hits = answers, deque[bool](maxlen=_LOOKS)
        self._started = self._active_at = now
        self._written, self._seconds = 0, 0.0  # at `_active_at`

    def judge(self, look: Look, now: float) -> bool:
        """True if the rank is to be asked now."""
        self._count(look, now)
        hits, answers, must_ask = sum(self._hits), self._answers, False
        if look.at_barrier:
            state = AT_BARRIER
        elif hits >= (1 if self.state == IN_MPI else _HITS):
            must_ask = look.can_be_asked and answers.asked_at is None
            answers.asked_at = now if must_ask else answers.asked_at
            has_stayed = now >= (answers.asked_at or 0) + _PATIENCE * answers.longest
            state = IN_MPI if has_stayed or not look.can_be_asked else ""
        elif look.seen is Seen.DENIED:
            state = UNSEEN
        else:
            state = IDLE if now > self._active_at + _IDLE_FOR else ""
        is_hot = (hits and state != IN_MPI and not answers.longest) or now < self._started + 1
        self.pause = _FAST if is_hot else 5 * _FAST if hits else _SLOW
        if state != self.state:
            self.stuck_at = now + STUCK_FOR if state in (IN_MPI, AT_BARRIER) else inf
        self.state = state
        return must_ask

    def _count(self, look: Look, now: float) -> None:
        has_written = look.written != self._written  # MPI may be writing a file
        if has_written or abs(look.seconds - self._seconds) > _IDLE_FOR * _IDLE_SHARE:
            self._active_at, self._seconds, self._written = now, look.seconds, look.written
        self.looks = 0 if look.is_stopped else self.looks + 1
        self.has_been_elsewhere |= look.seen in (Seen.ELSEWHERE, Seen.DENIED)
        if has_written or look.seen in (Seen.ELSEWHERE, Seen.DENIED):
            self._hits.clear()
        if look.seen in (Seen.IN_MPI, Seen.NOWHERE):
            self._hits.append(look.seen is Seen.IN_MPI)
