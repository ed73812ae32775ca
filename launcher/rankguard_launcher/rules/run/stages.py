"""The stages of a run, and what its rules and the hub's driver say to each other."""

from math import inf
from typing import Any

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import Message
from rankguard_launcher.model.protocol import Sweep as Sweep
from rankguard_launcher.model.verdict import Verdict
from rankguard_launcher.rules.table import Messages


class Preparing(Data):
    """The tracker makes its run."""

    events: Messages  # for the first attempt
    until: float = inf


class AwaitingHosts(Data):
    """With one command on each host: the hosts come."""

    events: Messages
    until: float
    limit: float


class Attempting(Data):
    """The attempt's rules decide."""

    events: Messages  # of this instant, which the job takes together
    launcher_runs: bool = True


class AwaitingLauncher(Data):
    """In front: supervisors have the exit code, and the launcher has time to exit."""

    until: float
    patience: float  # anew, while it passes the job's output on to a slow reader
    limit: float


class Sweeping(Data):
    """In front: the launcher, if it hangs, and whatever has fallen to us are ended."""


class CheckingHost(Data):
    """In front: a host is checked, to take a bad one's place."""

    host: str
    old_ranks_gone_at: float


class Regrouping(Data):
    """With one command on each host: their ranks end, and a lost one may return."""

    until: float
    limit: float
    old_ranks_gone_at: float


class Delaying(Data):
    """The restart delay passes, and ranks that were cut off have time to end by themselves."""

    until: float
    in_place: bool


class RunningHook(Data):
    """--on-restart runs."""

    in_place: bool
    until: float = inf


class Recording(Data):
    """The verdict goes to the record, the summary, the tracker and --on-exit."""


class Requeueing(Data):
    """The scheduler is asked to run the job again."""


class Done(Data):
    """The process exits."""

    code: int


Stage = (
    Preparing | AwaitingHosts | Attempting | AwaitingLauncher | Sweeping
    | CheckingHost | Regrouping | Delaying
    | RunningHook | Recording | Requeueing | Done
)  # fmt: skip


# From the driver.


class Prepared(Message):
    pass


class HostsChanged(Message):
    hosts: list[list[Any]]  # in order: each one's name, its ranks, and whether it is idle


class HostDisagrees(Message):
    why: str


class RestartCalled(Message):
    """A client of a held world has called restart()."""


class TimeToGrow(Message):
    pass


class StopCommand(Message):
    """The signal or notice that follows is from `rankguard stop`."""


class TimeLeft(Message):
    answer: float | str  # seconds to the scheduler's time limit, or why they are unknown


class LauncherGone(Message):
    """Every process that we started for this attempt has exited."""


class OutputBlocked(Message):
    pass


class LauncherWorks(Message):
    """It, or a process that it has started here, has computed, read or written."""


class Swept(Message):
    left: list[str]


class HostChecked(Message):
    problem: str


class HookDone(Message):
    pass


class Recorded(Message):
    pass


class RequeueSettled(Message):
    pass


class StageTimeUp(Message):
    pass


class Tick(Message):
    """Some deadline has passed. It is there for the trace."""


# To the driver.


class BeginAttempt(Message):
    in_place: bool = False
    is_regrouping: bool = False


class AskTimeLeft(Message):
    pass


class RecordCauses(Message):
    """Write the causes so far, in case we are killed before the end."""

    verdict: Verdict


class AttemptSummary(Data):
    """What the record keeps of one, beside its verdict."""

    number: int
    hosts: list[str]
    excluded: list[str]
    progress: tuple[float, ...]  # its first and its last, if it made any
    cold_because: str


class EndAttempt(Message):
    """Another follows."""

    verdict: Verdict
    attempt: AttemptSummary


class CheckHost(Message):
    host: str


class RunHook(Message):
    verdict: Verdict


class CancelCommand(Message):
    """Kill the check, or --on-restart."""


class GiveUp(Message):
    """Restarts are left, but none follows."""

    why: str


class Record(Message):
    verdict: Verdict


class Requeue(Message):
    left_early: bool


class RequeueNow(Message):
    """Requeue without waiting for the allocation's other jobs."""
