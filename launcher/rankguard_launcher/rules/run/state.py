"""What the rules know of a run, beside its stage."""

from collections.abc import Sequence
from math import inf

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import HERE, Message, VerdictSoFar
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.attempt.attempt import Attempt
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.contact import Contact
from rankguard_launcher.rules.run.hosts import Hosts
from rankguard_launcher.rules.run.policy import Policy
from rankguard_launcher.rules.table import Messages


class Form(Data):
    """How the job was started."""

    machine: str  # the hub's
    size: int | None  # in front, it is known only if the launcher is our own choice
    launcher: str = ""  # its name, if we are in front of it
    may_queue: bool = False
    pool: Sequence[str] = ()  # the hosts that it may use, if we can choose among them
    nodes: Sequence[int] = ()  # the fewest and the most, if there is one command on each host
    hosts_may_return: bool = False
    host: str = ""  # the hub's own, among those

    @property
    def is_elastic(self) -> bool:
        return len(set(self.nodes)) > 1

    @property
    def in_front(self) -> bool:
        return bool(self.launcher)


class State:
    def __init__(self, settings: Settings, form: Form, now: float) -> None:
        self.given, self.form, self.now = settings, form, now
        self.began_at = now  # under the job's first hub
        self.stage: stages.Stage = stages.Preparing([])
        self.orders: Messages = []
        self.restarts = self.regroupings = 0  # the first includes the second
        self.is_told_to_stop = self.is_stopped_by_user = self.is_suspended = False
        self.has_had_notice = False  # so Slurm need not have ended the job, for it to be requeued
        self.is_end_agreed = not settings.hub_may_move  # or other hosts might still go on
        self.notices: list[tuple[float, str]] | None = None  # our own, once their time has begun
        fewest = settings.min_nodes or (form.nodes[0] if form.is_elastic else 0)
        self.policy, self.hosts = Policy(settings), Hosts(form.pool, fewest)
        self.present: dict[str, int] = {}  # the hosts that have come, with their numbers of ranks
        self.spares: set[str] = set()  # among those
        self.leaving: set[str] = set()  # those that have had TERM
        self.old_hosts_missing = 0  # after a change of hub: those that had ranks, and have not come
        self.old_hosts_gone_at = now  # by when the ranks of those have ended by themselves
        self.first_machine = ""  # rank 0's, in the first attempt
        self.all_are_idle, self.last_came_at = True, now
        self.cold_because = ""  # why the supervisors could not stay
        self.renew()

    @property
    def age(self) -> float:
        return self.now - self.began_at

    @property
    def has_more(self) -> bool:
        return self.policy.has_more(self.age)

    def renew(self, start_took: float = inf) -> None:
        """What lasts for one attempt."""
        self.settings = settings = self.given
        form = self.form
        self.attempt = Attempt(settings, form.size, form.machine, form.in_front, self.now)
        self.attempt.stall.start_took = start_took
        self.attempt.launcher.carries_output = form.in_front and not (form.size or form.nodes)
        self.contact = Contact(settings, form.machine, form.in_front, self.now)
        self.attempt.cold_because, self.excluded = self.cold_because, list(self.hosts.excluded)
        self.is_judged = self.is_growing = self.is_renewing = self.is_regrouping = False
        self.is_last_attempt = self.is_recorded = False
        self.checked_spares: set[str] = set()
        self.term_at = inf  # when the first host that leaves had it
        self.noted: object = None
        self.so_far: VerdictSoFar | None = None

    def summary(self) -> stages.AttemptSummary:
        attempt, members = self.attempt, self.attempt.roster.members
        hosts = list(dict.fromkeys(members[rank].host for rank in sorted(members)))
        hosts = hosts or [name.partition("#")[0] for name, _ in self.hosts.plan if self.form.nodes]
        span = attempt.progress_span.span or ()
        return stages.AttemptSummary(
            self.restarts + 1, hosts, self.excluded, span, attempt.cold_because
        )

    def do(self, act: Message) -> None:
        self.orders.append((HERE, act))
