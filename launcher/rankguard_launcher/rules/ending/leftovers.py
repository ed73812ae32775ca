"""When is a leftover process killed? A leftover is one that runs on after the rank's command.

If the job has succeeded, the leftovers are judged together, since one may be waiting for another.
The first row that applies counts:

    srun would kill them          They are ended at once
    one holds the rank's output   Its launcher would wait, so we do, until they have done nothing
                                  for the stop timeout
    they work, or may yet         They get the stop timeout. To cut their work then fails the job
    they do nothing               They are ended after SETTLE seconds

If the job has failed or is served, each leftover is judged alone. Whichever row applies, it is
ended at the latest when the stop timeout has passed, unless a save is still being written:

    it is blocked or stopped      It is ended at once
    it runs, or takes a short nap It is ended SETTLE seconds after its last sign of work
    it is a filter or a cleaner   It waits until the others are gone. Then it gets SETTLE seconds,
                                  even if it is blocked, and more while it has input to read

A filter reads a pipe that the job has written to, as `tee` does. A cleaner removes what the others
leave, as the resource tracker of multiprocessing does.

To be ended is to get TERM, and KILL one --term-grace later. Every guess here can only delay that.
"""

import enum
from collections.abc import Sequence

from rankguard_launcher.rules.ending.process import Key, Process

SETTLE = 5.0
BYTES, _SECONDS = 1 << 18, 0.5  # a sign of work; a monitor that logs now and then gives none
_BUSY_SHARE = 0.03  # of a processor. A process that only polls uses less
_SHORTEST_SPAN = 0.5  # in less, one tick of the kernel's clock would be that share


class Outcome(enum.Enum):
    WAIT = enum.auto()
    IDLE = enum.auto()  # they are ended, and the job has still succeeded
    CUT = enum.auto()  # they are ended in the middle of their work


class AfterSuccess:
    def __init__(self, stop_timeout: float, now: float) -> None:
        self._timeout, self._settle = stop_timeout, min(SETTLE, stop_timeout / 2)
        self._since = self._worked_at = now  # the first is when none held the output any more
        self._work = Work()

    def judge(self, processes: Sequence[Process], hold_output: bool, now: float) -> Outcome:
        if self._work.is_new(processes, now):
            self._worked_at = now
        if hold_output:
            self._since = now
            return Outcome.WAIT if now < self._worked_at + self._timeout else Outcome.IDLE
        are_working = self._worked_at > self._since + self._settle  # before that, it is their start
        if now >= self._since + self._timeout:
            return Outcome.CUT if are_working else Outcome.IDLE
        is_quiet = now >= max(self._worked_at, self._since) + self._settle and not are_working
        is_idle = is_quiet and not any(map(self._may_wake, processes))
        return Outcome.IDLE if is_idle else Outcome.WAIT

    def _may_wake(self, process: Process) -> bool:
        nap = process.nap()
        may_wake = process.has_connection() if nap is None else nap < self._timeout
        return may_wake and process.state != "T"


class AfterFailure:
    _may_be_blocked = False

    def __init__(self, now: float, deadline: float, may_compute: bool) -> None:
        """What a failed command leaves is as likely to spin, waiting for it, as to compute."""
        self._settled_at, self._deadline, self._may_compute = now + SETTLE, deadline, may_compute
        self._counts: dict[int, tuple[int, float]] = {}  # bytes and seconds, at its latest sign
        self._spared_until: dict[int, float] = {}

    def is_at_work(self, process: Process, now: float) -> bool:
        counts = written, seconds = process.written(), process.seconds() * self._may_compute
        before = self._counts.setdefault(process.pid, counts)
        if written >= before[0] + BYTES or seconds >= before[1] + _SECONDS:
            self._counts[process.pid], self._spared_until[process.pid] = counts, now + SETTLE
        until = self._spared_until.get(process.pid, self._settled_at)
        if process.state == "T" or now >= min(until, self._deadline):
            return False
        if (length := process.nap()) is not None:
            return now + length < until + 1
        return process.pid in self._spared_until or self._may_be_blocked or process.is_running()


class Followers(AfterFailure):
    """Filters and cleaners, once the others are gone."""

    _may_be_blocked = True

    def __init__(self, now: float, deadline: float) -> None:
        super().__init__(now, deadline, may_compute=True)

    def is_at_work(self, process: Process, now: float) -> bool:
        if process.state != "T" and process.has_unread_input():
            self._settled_at = now + SETTLE
            return now + (process.nap() or 0) < self._deadline
        return super().is_at_work(process, now)


class Work:
    """Whether some processes have computed, read or written, or are others, since the last look."""

    def __init__(self) -> None:
        self._moved: dict[Key, int] | None = None
        self._seconds = self._looked_at = 0.0

    def is_new(self, processes: Sequence[Process], now: float) -> bool:
        moved = {process.key: process.moved() for process in processes}
        seconds = sum(process.seconds() for process in processes)
        is_busy = seconds - self._seconds > _BUSY_SHARE * max(now - self._looked_at, _SHORTEST_SPAN)
        is_new = self._moved is not None and (is_busy or moved != self._moved)
        self._moved, self._seconds, self._looked_at = moved, seconds, now
        return is_new
