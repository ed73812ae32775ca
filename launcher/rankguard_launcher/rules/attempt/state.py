"""What the rules know of an attempt, beside its stage. Each part keeps its own deadline."""

from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB, Cause, Message
from rankguard_launcher.model.repeats import Repeats
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.verdict import Findings
from rankguard_launcher.rules.attempt import stages
from rankguard_launcher.rules.attempt.agreement import Agreement
from rankguard_launcher.rules.attempt.batches import Batches
from rankguard_launcher.rules.attempt.departures import Departures
from rankguard_launcher.rules.attempt.progress_span import ProgressSpan
from rankguard_launcher.rules.attempt.roster import Roster
from rankguard_launcher.rules.attempt.stall import StallWatch
from rankguard_launcher.rules.attempt.timeouts import Timeouts
from rankguard_launcher.rules.table import Messages


class Task:
    """The command of a served job."""

    def __init__(self) -> None:
        self.runs = self.has_connected = self.is_blamed = False
        self.end: p.Ended | None = None  # its first word of failing, or its exit


class RollCall:
    def __init__(self, ranks: set[int], until: float) -> None:
        self.silent, self.until = set(ranks), until

    def hear(self, rank: int) -> bool:
        """True once all have answered."""
        self.silent.discard(rank)
        return not self.silent


class Suspects:
    """Ranks that have failed, until it is known which was the first."""

    def __init__(self) -> None:
        self.ends: dict[int, p.Ended] = {}
        self.real_cause_by = inf
        self.roll_call: RollCall | None = None


class Stop:
    """What has asked the job to end early."""

    def __init__(self) -> None:
        self.signum: int | None = None  # the first
        self.by_slurm = False  # any of them
        self.signums: set[int] = set()
        self.repeats = Repeats()
        self.notice: p.Noticed | None = None
        self.noticed_at = -inf  # the last time
        self.is_heeded = False
        self.save_ends = -inf
        self.agreement: Agreement | None = None


class Launcher:
    def __init__(self, in_front: bool, machine: str) -> None:
        self.in_front, self.machine = in_front, machine  # where the hub is
        self.may_start_more = not in_front  # supervisors, which would otherwise find nobody
        self.front_loss: Cause | None = None  # not yet a finding: a signal may come first
        self.orphaned_at = inf
        self.carries_output = False  # so its own failure is the job's


class State:
    def __init__(
        self, settings: Settings, size: int | None, machine: str, in_front: bool, now: float
    ) -> None:
        self.settings, self.now = settings, now
        self.stage: stages.Stage = stages.Joining()
        self.orders: Messages = []
        self.findings = Findings()
        self.roster = Roster(size)
        self.launcher = Launcher(in_front, machine)
        self.task = Task()
        self.batches = Batches()
        self.suspects = Suspects()
        self.departures = Departures(settings)
        self.hint_call: tuple[int, RollCall] | None = None  # about a rank that says it is failing
        self.stop = Stop()
        self.stall = StallWatch(settings)
        self.timeouts = Timeouts()
        self.raised: dict[int, p.ServerRaised] = {}  # by rank, the earliest first
        self.progress_span = ProgressSpan()
        self.cold_because = ""
        self.is_to_be_followed = False  # by a new launch, as far as the run can tell
        self.may_be_followed = False  # by any attempt, though this one has yet to be judged
        self.hardware_at: dict[tuple[int, str, str], float] = {}  # for each of the findings'
        self.gpus_answered: set[int] = set()  # by rank
        self.unusable: dict[int, str] = {}  # by rank: why its host cannot take another attempt
        self.troubles: set[str] = set()  # those that the user has been warned of
        self.is_unfinished = False  # the ranks have succeeded, and leftovers or a reader go on
        self.shutdown_by = inf  # set once the work is over

    @property
    def is_ending(self) -> bool:
        return isinstance(self.stage, (stages.Ending, stages.Done))

    @property
    def stalls_at(self) -> float:
        """A batch that waits for the servers to start has the start-up timeout."""
        if self.settings.serve and not (self.settings.sees_batches or self.task.runs):
            return inf  # another's server shows no progress while it stops
        return self.stall.deadline if not self.settings.serve or self.roster.all_ready else inf

    def begin_shutdown(self, since: float) -> None:
        if not self.is_ending:
            self.shutdown_by = min(self.shutdown_by, since + self.settings.stop_timeout)

    def order(self, message: Message, rank: int = HUB) -> None:
        self.orders.append((rank, message))

    def cause(
        self, kind: str, code: int, message: str, rank: int | None, detail: str = "", hint: str = ""
    ) -> Cause:
        if rank is None or rank == HUB:
            return Cause(kind, code, message, None, None, detail, hint)
        return Cause(kind, code, message, rank, self.roster.host(rank), detail, hint)

    def naming(self, found: p.Diagnosed, cause: Cause) -> Cause:
        host = None if found.rank is None else found.host or self.roster.host(found.rank)
        return cause.replace(rank=found.rank, host=host, detail=found.detail)
