"""One rank, as its supervisor sees it: events and the time go in, and orders come out."""

from collections.abc import Sequence
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB, Message
from rankguard_launcher.rules.rank import stages
from rankguard_launcher.rules.rank.state import State
from rankguard_launcher.rules.rank.table import TABLE
from rankguard_launcher.rules.table import Messages

_VERDICT_WAIT = 5  # of silence, past the TERM grace, from a hub that is ending the job


class Rank(State):
    def step(self, now: float, events: Sequence[tuple[int, Message]] = ()) -> Messages:
        """Each event is from the HUB or from HERE, and each order is for one of the two."""
        self.now = now
        for source, event in events:
            self._apply(source, event)
        if self.answer_by <= now:
            self.answer_by = inf
            self._apply(HERE, stages.SignalUnanswered())
        if self.agree_by <= now:
            self._apply(HERE, stages.NoStepAgreed())
        if self._silence_at <= now:
            self._apply(HERE, stages.Silence())
        if self._save_ends <= now:
            self._apply(HERE, stages.SaveTimeUp())
        orders, self.orders = self.orders, []
        return orders

    @property
    def deadline(self) -> float:
        """When `step` must be called, even if nothing has happened."""
        if isinstance(self.stage, stages.Done):
            return inf
        return min(self.answer_by, self.agree_by, self._silence_at, self._save_ends)

    @property
    def _save_ends(self) -> float:
        return self.stage.until if isinstance(self.stage, stages.SavingAlone) else inf

    @property
    def _silence_at(self) -> float:
        stage, settings = self.stage, self.settings
        if self.has_hub or isinstance(stage, (stages.SavingAlone, stages.CleaningAlone)):
            return inf
        if isinstance(stage, stages.Connecting):
            return self.heard_at + p.WELCOME_WAIT
        # Longer than the hub waits, so that the record has its view of a partition first.
        patience = settings.peer_timeout + 3 * settings.ping_interval
        if isinstance(stage, (stages.Cleaning, stages.Clean)):
            patience = min(patience, settings.term_grace + _VERDICT_WAIT)
        return self.heard_at + patience

    def _apply(self, source: int, event: Message) -> None:
        stage = self.stage
        if source == HUB:
            self.heard_at = self.now
        elif self.is_suspended and isinstance(event, p.Signalled | p.Lost):
            self._apply(HERE, p.Paused(False))
        TABLE.rule(event, source, stage)(self, event)
        if isinstance(stage, stages.Connecting) and self.stage is not stage:
            for early in stage.early:
                self._apply(HERE, early)
