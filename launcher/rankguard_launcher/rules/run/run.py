"""A run of attempts, as the hub sees it: events and the time go in, and orders come out."""

from collections.abc import Sequence
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB, Message
from rankguard_launcher.rules.attempt.stages import Running
from rankguard_launcher.rules.run import moves, regrouping, restarts, stages
from rankguard_launcher.rules.run.state import State
from rankguard_launcher.rules.run.table import TABLE
from rankguard_launcher.rules.table import Messages


class Run(State):
    def step(
        self, now: float, events: Sequence[tuple[int, Message]] = ()
    ) -> tuple[Messages, Messages]:
        """Returns the events that counted, which are all that a replay needs, and the orders."""
        self.now = now
        news = self.contact.hear(now, events)
        if self.contact.ping_at <= now:
            self.orders.append((HUB, p.Ping()))
            is_at_work = isinstance(self.attempt.stage, Running) and not self.attempt.work_is_over
            losses = self.contact.hear(now, self.contact.ping(now, is_at_work))
            hang_up = p.HangUp(is_on_purpose=True)
            self.orders += [(rank, hang_up) for rank, e in losses if isinstance(e, p.Lost)]
            # Once the work has succeeded, a host that is cut off is no failure, and nor are we.
            has_succeeded = self.attempt.is_ending and not self.attempt.findings.causes
            news += [e for e in losses if not (has_succeeded and isinstance(e[1], p.Failed))]
            if warning := self.contact.warning(now):
                self.do(p.Say(warning))
        if not news and self._work_at <= now:
            news.append((HUB, stages.Tick()))
        for rank, event in news:
            self._apply(rank, event)
        while self.notices and self.notices[0][0] <= now:
            self._apply(HUB, p.Noticed(self.notices.pop(0)[1]))
        if regrouping.grows_at(self) <= now:
            self._apply(HUB, stages.TimeToGrow())
        if self._stage_ends <= now:
            self._apply(HUB, stages.StageTimeUp())
        if news and isinstance(stage := self.stage, stages.Attempting):
            self.attempt.is_to_be_followed = restarts.is_in_sight(self)
            self.attempt.may_be_followed = restarts.is_possible(self)
            restarts.announce_last_attempt(self)
            moves.step_attempt(self, stage)
            if self.attempt.is_done:
                restarts.end_attempt(self, stage.launcher_runs)
        orders, self.orders = self.orders, []
        return news, orders

    @property
    def deadline(self) -> float:
        """When `step` must be called, even if nothing has happened."""
        return (
            inf if isinstance(self.stage, stages.Done) else min(self._work_at, self.contact.ping_at)
        )

    @property
    def _work_at(self) -> float:
        of_job = self.attempt.deadline if isinstance(self.stage, stages.Attempting) else inf
        of_notice = self.notices[0][0] if self.notices else inf
        return min(of_job, of_notice, self._stage_ends, regrouping.grows_at(self))

    @property
    def _stage_ends(self) -> float:
        return getattr(self.stage, "until", inf)

    def _apply(self, rank: int, event: Message) -> None:
        if self.is_suspended and isinstance(event, p.Signalled | p.Lost | p.LauncherExited):
            self._apply(HUB, p.Paused(False))
        TABLE.rule(event, "", self.stage)(self, rank, event)
