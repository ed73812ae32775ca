"""What the rules know of a run, beside its stage."""

from collections.abc import Sequence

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

    @property
    def is_elastic(self) -> bool:
        return len(set(self.nodes)) > 1

    @property
    def in_front(self) -> bool:
        return bool(self.launcher)


class State:
    def __init__(self, settings: Settings, form: Form, now: float) -> None:
        self.settings, self.form, self.now = settings, form, now
        self.stage: stages.Stage = stages.Preparing([])
        self.orders: Messages = []
        self.restarts = self.regroupings = 0  # the first includes the second
        self.is_told_to_stop = self.is_stopped_by_user = self.is_suspended = False
        self.notices: list[tuple[float, str]] | None = None  # our own, once their time has begun
        fewest = settings.min_nodes or (form.nodes[0] if form.is_elastic else 0)
        self.policy, self.hosts = Policy(settings), Hosts(form.pool, fewest)
        self.present: dict[str, int] = {}  # the hosts that have come, with their numbers of ranks
        self.all_are_idle, self.last_came_at = True, now
        self.cold_because = ""  # why the supervisors could not stay
        self.renew()

    def renew(self) -> None:
        """What lasts for one attempt."""
        settings, form = self.settings, self.form
        self.attempt = Attempt(settings, form.size, form.machine, form.in_front, self.now)
        self.attempt.launcher.carries_output = form.in_front and not (form.size or form.nodes)
        self.contact = Contact(settings, form.machine, form.in_front, self.now)
        self.attempt.cold_because, self.excluded = self.cold_because, list(self.hosts.excluded)
        self.is_judged = self.is_growing = self.is_renewing = self.is_regrouping = False
        self.noted: object = None
        self.so_far: VerdictSoFar | None = None

    def summary(self) -> stages.AttemptSummary:
        attempt, members = self.attempt, self.attempt.roster.members
        hosts = list(dict.fromkeys(members[rank].host for rank in sorted(members)))
        span = attempt.progress_span.span or ()
        return stages.AttemptSummary(
            self.restarts + 1, hosts, self.excluded, span, attempt.cold_because
        )

    def do(self, act: Message) -> None:
        self.orders.append((HERE, act))
