"""How long a job that has succeeded waits for the processes that a rank's command left running.

They are judged together, since one may be waiting for another.

    one holds the rank's output   Its launcher would wait, so we do, until they have done nothing
                                  for the stop timeout
    they work, or may yet         They get the stop timeout. To cut their work then fails the job
    they do nothing               They are ended after a few seconds
"""

import enum

from rankguard_launcher.model.data import Data

SETTLE = 5.0  # what they do in this time may only be their start


class Sighting(Data):
    """What they have done since the last one, and how they are now."""

    have_worked: bool
    hold_output: bool
    may_wake: bool  # one sleeps for less than the stop timeout, or waits for a server


class Outcome(enum.Enum):
    WAIT = enum.auto()
    IDLE = enum.auto()  # they are ended, and the job has still succeeded
    CUT = enum.auto()  # they are ended in the middle of their work


class Wait:
    def __init__(self, stop_timeout: float, now: float) -> None:
        self._timeout, self._settle = stop_timeout, min(SETTLE, stop_timeout / 2)
        self._since = self._worked_at = now  # the first is when none held the output any more

    def judge(self, seen: Sighting, now: float) -> Outcome:
        if seen.have_worked:
            self._worked_at = now
        if seen.hold_output:
            self._since = now
            return Outcome.WAIT if now < self._worked_at + self._timeout else Outcome.IDLE
        are_working = self._worked_at > self._since + self._settle
        if now >= self._since + self._timeout:
            return Outcome.CUT if are_working else Outcome.IDLE
        is_quiet = now >= max(self._worked_at, self._since) + self._settle
        return Outcome.IDLE if is_quiet and not (are_working or seen.may_wake) else Outcome.WAIT
