"""One attempt at a job, as its driver sees it: events and the time go in, and orders come out."""

from collections.abc import Iterator, Sequence
from math import inf
from operator import itemgetter

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Cause, Message
from rankguard_launcher.rules.attempt import blaming, ending, exits, signals, stages, startup
from rankguard_launcher.rules.attempt.state import State
from rankguard_launcher.rules.attempt.table import TABLE
from rankguard_launcher.rules.table import Messages


class Attempt(State):
    deadline = inf  # when `step` must be called, even if nothing has happened

    def expect_ranks(self, now: float) -> None:
        """Start the start-up timeout, unless a launcher may still be waiting in a queue."""
        startup.expect_ranks(self, now)
        self.deadline = self.roster.ready_by

    def step(self, now: float, events: Sequence[tuple[int, Message]] = ()) -> Messages:
        self.now = now
        moves = (isinstance(event, p.Progress | p.Phases) for _, event in events)
        if self.stalls_at <= now and not any(moves):
            self._apply(HUB, stages.Stalled())  # before another cause of this instant
        for rank, event in events:
            if heard := signals.excuse(self, rank, event):
                self._apply(rank, heard)
        while True:
            exits.watch_while_awaited(self)
            self.deadline, kind = min(self._deadlines(), key=itemgetter(0), default=(inf, Message))
            if self.deadline > now:
                break
            self._apply(HUB, kind())
        self.findings.settle()
        blaming.missing_rank(self)
        blaming.server_that_raised(self)
        orders, self.orders = self.orders, []
        return orders

    @property
    def is_done(self) -> bool:
        return isinstance(self.stage, stages.Done)

    @property
    def work_is_over(self) -> bool:
        return self.shutdown_by < inf or self.stall.diagnosed_by < inf

    def verdict(self) -> v.Verdict:
        notice = self.stop.notice if self.stop.is_heeded else None
        code = self.settings.early_exit_code
        early = Cause(v.NOTICE, code, f"left early because {notice.reason}") if notice else None
        return self.findings.verdict(early, self.roster.grouped_fates())

    def _apply(self, rank: int, event: Message) -> None:
        role = event.role if isinstance(event, p.Ended) else ""
        TABLE.rule(event, role, self.stage)(self, rank, event)

    def _deadlines(self) -> Iterator[tuple[float, type[Message]]]:
        """Of those that pass at one instant, the first here is acted on first."""
        if not self.is_ending:
            yield self.stalls_at, stages.Stalled
            yield self.roster.ready_by, stages.StartupTimeUp
            yield self.shutdown_by, stages.ShutdownTimeUp
            yield self.batches.failed_at + self.settings.shutdown_grace, stages.BatchTimeUp
            yield self.stall.diagnosed_by, stages.DiagnosisTimeUp
            yield self.launcher.orphaned_at, stages.Orphaned
            yield self.suspects.real_cause_by, stages.RealCauseTimeUp
            yield self.departures.say_at, stages.StillLeaving
            if self.hint_call:
                yield self.hint_call[1].until, stages.HintCallTimeUp
            if self.suspects.roll_call:
                yield self.suspects.roll_call.until, stages.RollCallTimeUp
            if self.stop.agreement:
                yield self.stop.agreement.until, stages.AgreementTimeUp
            if awaited := exits.awaited(self):
                yield self.departures.first_stuck(awaited, self.roster)[0], stages.Stuck
            if exits.may_strand(self):
                yield self.departures.all_blocked_at(self.roster), stages.Stranded
        if isinstance(self.stage, stages.Ending):
            yield ending.gives_up_at(self), stages.StageTimeUp
        elif not isinstance(self.stage, (stages.Joining, stages.Done)):
            yield self.stage.until, stages.StageTimeUp
