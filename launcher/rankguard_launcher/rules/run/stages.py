"""The stages of a run, and what its rules and the hub's driver say to each other."""

from collections.abc import Sequence
from math import inf
from typing import Any

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import Message
from rankguard_launcher.model.protocol import Sweep as Sweep
from rankguard_launcher.model.verdict import Verdict
from rankguard_launcher.rules.table import Messages


class Preparing(Data):
    """Each tracker creates its run for the job."""

    events: Messages  # for the first attempt
    until: float = inf


class AwaitingHosts(Data):
    """With one command on each host, the hub waits for the hosts to join."""

    events: Messages
    until: float
    limit: float


class TakingOver(Data):
    """This host has been chosen as the new hub, and waits for a majority to connect."""

    until: float
    old_ranks_gone_at: float


class Attempting(Data):
    """An attempt is under way, and goes through its own stages."""

    events: Messages  # of this instant, which the job takes together
    launcher_runs: bool = True


class AwaitingLauncher(Data):
    """The ranks have their exit code, and the hub waits for the launcher to exit."""

    until: float
    patience: float  # anew, while it passes the job's output on to a slow reader
    limit: float


class Sweeping(Data):
    """The hub ends any process that is left, including a launcher that hangs."""


class Parting(Data):
    """Some hosts have had TERM. The hub waits to see whether the other hosts get it too."""

    until: float


class CheckingHost(Data):
    """A host is checked before the next attempt may use it."""

    host: str
    old_ranks_gone_at: float


class Regrouping(Data):
    """With one command on each host, the hub waits for the old ranks to end, and for hosts."""

    until: float
    limit: float
    old_ranks_gone_at: float


class Delaying(Data):
    """The restart delay passes, and ranks that were cut off have time to end by themselves."""

    until: float
    in_place: bool


class CheckingSaves(Data):
    """Incomplete checkpoints are moved aside."""

    in_place: bool
    until: float = inf


class RunningHook(Data):
    """The command of --on-restart runs."""

    in_place: bool
    until: float = inf


class Recording(Data):
    """The hub writes the record and the summary, tells the trackers, and runs --on-exit."""


class Requeueing(Data):
    """The scheduler is asked to run the job again."""


class Done(Data):
    """The job is over, or this process is no longer its hub."""

    code: int


Stage = (
    Preparing | AwaitingHosts | TakingOver | Attempting | AwaitingLauncher | Sweeping
    | Parting | CheckingHost | Regrouping | Delaying | CheckingSaves
    | RunningHook | Recording | Requeueing | Done
)  # fmt: skip


# From the driver.


class Prepared(Message):
    pass


class HostsChanged(Message):
    hosts: list[list[Any]]  # in order: each one's name, its ranks, and whether it is idle
    spares: Sequence[str] = ()  # among those
    has_majority: bool = True
    missing: int = 0  # hosts that had ranks under the last hub, and have not come to this one


class TookOver(Message):
    """In place of Prepared, for a hub that is not the job's first."""

    run: dict[str, Any]
    age: float  # the job's
    old_hub: str
    is_old_hub_gone: bool  # for certain
    may_have_ranks: bool  # its host, or another that is gone


class EndAgreed(Message):
    """A majority of the hosts knows that no attempt is to follow."""

    holds: bool  # a job that had succeeded can yet fail, as when its leftovers are cut short


class SavesChecked(Message):
    has_saved: bool | None  # the attempt has made a whole checkpoint; None if we cannot tell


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
    is_spare: bool = True  # False for a bad host's second chance
    # A faulty GPU may be one that the job does not use. So it costs a host its second chance only
    # if the job can go back into the queue.
    may_requeue: bool = False


class CheckSaves(Message):
    pass


class DismissHosts(Message):
    """They exit, and the job goes on."""

    names: list[str]


class StepDown(Message):
    """Hang up on everyone, and leave the record to the next hub."""

    why: str
    code: int | None  # with which this host exits; None if it is to look for that hub


class RunHook(Message):
    verdict: Verdict


class CancelCommand(Message):
    """Kill the check, or --on-restart."""


class GiveUp(Message):
    """Restarts were asked for, but none follows."""

    why: str


class Record(Message):
    verdict: Verdict


class Requeue(Message):
    left_early: bool  # or has lost its hosts. Otherwise only if the scheduler has ended the job
    bad_hosts: Sequence[str] = ()  # which the next run is to keep off


class RequeueNow(Message):
    """Requeue without waiting for the allocation's other jobs."""
