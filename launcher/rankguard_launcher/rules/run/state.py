"""What the rules know of a run, beside its stage."""

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import HERE, Message, VerdictSoFar
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.job.attempt import Job
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.contact import Contact
from rankguard_launcher.rules.table import Messages


class Form(Data):
    """How the job was started."""

    machine: str  # the hub's
    size: int | None  # in front, it is known only if the launcher is our own choice
    launcher: str = ""  # its name, if we are in front of it
    may_queue: bool = False

    @property
    def in_front(self) -> bool:
        return bool(self.launcher)


class State:
    def __init__(self, settings: Settings, form: Form, now: float) -> None:
        self.settings, self.form, self.now = settings, form, now
        self.stage: stages.Stage = stages.Preparing([])
        self.orders: Messages = []
        self.restarts = 0
        self.is_told_to_stop = self.is_stopped_by_user = self.is_suspended = False
        self.notices: list[tuple[float, str]] | None = None  # our own, once their time has begun
        self.renew()

    def renew(self) -> None:
        """What lasts for one attempt."""
        settings, form = self.settings, self.form
        self.job = Job(settings, form.size, form.machine, form.in_front, self.now)
        self.contact = Contact(settings, form.machine, form.in_front, self.now)
        self.noted: object = None
        self.so_far: VerdictSoFar | None = None

    def do(self, act: Message) -> None:
        self.orders.append((HERE, act))
