"""What the rules know of a rank, beside its stage."""

from math import inf
from typing import Any

from rankguard_launcher.model.protocol import HERE, HUB, Message, VerdictSoFar
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.rank import stages
from rankguard_launcher.rules.table import Messages


class State:
    def __init__(self, has_hub: bool, now: float, number: int = 0) -> None:
        """With `has_hub`, the hub is in this rank's agent, and cannot be lost."""
        self.has_hub, self.is_beside_hub, self.now = has_hub, has_hub and number == 0, now
        self.stage: stages.Stage = stages.Connecting([])
        self.orders: Messages = []
        self.settings = Settings()
        self.job: dict[str, Any] = {}  # from the welcome
        self.is_deputy = self.is_suspended = False
        self.is_last_attempt = False  # the hub has said so
        self.so_far: VerdictSoFar | None = None
        self.signum = 0  # the first that was to end the job
        self.by_slurm = False  # of that one
        self.is_delivered_early = False  # that one, before the hub had ordered it
        self.is_heeding = False  # a program here has had a stop notice, and may be saving
        self.noticed_at = -inf  # the last time
        self.running: set[str] = set()  # roles
        self.has_command = False  # the user's command was started here
        self.heard_at = now
        self.answer_by = self.agree_by = inf

    def do(self, order: Message) -> None:
        self.orders.append((HERE, order))

    def report(self, event: Message) -> None:
        self.orders.append((HUB, event))
