"""What must hold whatever befalls a job. It watches the parties, and tells their story."""

from math import inf

import faults as f

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.rules.run import stages

NETWORK = 0.5
# The manual's exceptions, and delays that use a save's time up.
MAY_CUT_A_SAVE = {f.two_interrupts, f.renew, f.failed_probe, f.kill_guard, *f.LONG}
SILENCING = {f.brief_freeze, f.brief_cut, *f.LONG}


class Broken(AssertionError):
    pass


def check(condition, breach):
    if not condition:
        raise Broken(breach)


class Promises:
    """Of one run. A requeue begins another."""

    def __init__(self, world):
        self.world, self.kernel, self.settings = world, world.kernel, world.settings
        self.verdict = None
        self.is_told_to_stop = self.is_stopped_by_user = self.is_recorded = False

    @property
    def may_requeue(self):
        return self.verdict.status == "KILLED" and not self.is_stopped_by_user

    def attempt_begins(self, hub):
        check(not (hub.attempt and self.is_told_to_stop), "it restarted after a signal or notice")
        run, struck = hub.run, self.world.struck
        check(
            run.restarts - run.regroupings <= self.settings.max_restarts, "it restarted too often"
        )
        changes = sum(fault in (*f.OF_HOSTS, *f.LONG) for fault in struck)
        check(
            run.regroupings <= changes * run.form.is_elastic + struck.count(f.renew),
            "it regrouped for no reason",
        )

    def rank_starts(self):
        for earlier in self.world.attempts[:-1]:
            # Nothing can end the rank of a frozen supervisor on a host that is cut off.
            for old in earlier.supervisors.values() if f.long_freeze not in earlier.faults else ():
                check(not old.programs.alive, "an earlier attempt's rank runs beside this one's")

    def hub_steps(self, hub, events, orders):
        attempt = hub.attempt
        self.tell(hub, events, orders)
        for rank, event in events:
            if isinstance(event, (p.Signalled, p.Noticed)):
                self.is_told_to_stop |= rank == HUB or not hub.exit_order
            elif isinstance(event, stages.StopCommand):
                self.is_stopped_by_user |= not self.is_recorded
            elif isinstance(event, stages.Recorded):
                self.is_recorded = True
        for _, order in orders:
            match order:
                case stages.RecordCauses(verdict) if attempt:
                    attempt.first_kind = attempt.first_kind or verdict.causes[0].kind
                case p.Deliver():
                    if hub.run.is_growing:  # that TERM has the checkpoint timeout too
                        attempt.signalled_at = min(attempt.signalled_at, self.kernel.now)
                    attempt.save_ends = hub.run.attempt.stop.save_ends + hub.lag
                case p.Exit(code) if attempt:
                    attempt.has_succeeded = code == 0
                case stages.EndAttempt(verdict):
                    self._judge(attempt, verdict)
                case stages.Record(verdict):
                    check(not self.verdict, "there are two verdicts")
                    self.verdict = self._judge(attempt, verdict)
                    self._judge_silence(hub.run, attempt, verdict)
                case stages.Requeue():
                    check(self.may_requeue, "it was requeued, though not cut short by others")
        is_busy = isinstance(hub.run.stage, (stages.Attempting, stages.Sweeping))
        if attempt and is_busy and not attempt.is_judged:  # a sweep may follow a restart's delay
            attempt.busy_at = self.kernel.now

    def program_is_ended(self, programs, program, why):
        attempt = programs.attempt
        self.kernel.tell(programs.supervisor, f"its {program.role} is ended by {why}")
        if program.state == "saving" and programs.signum and why != "a fault":
            has_time = self.kernel.now < attempt.save_ends - NETWORK
            check(not has_time or MAY_CUT_A_SAVE & set(attempt.faults), f"{why} cut a save")

    def supervisor_leaves(self, supervisor):
        check(not supervisor.programs.alive, "a supervisor left a process running")
        is_told = supervisor.attempt.has_succeeded
        check(supervisor.rules.stage.end.code or is_told, "a supervisor exited 0 of its own accord")

    def host_leaves(self, command, done):
        ranks = command.attempt.supervisors.values() if command.attempt else ()
        here = [each for each in ranks if each.host == command.host]
        check(not any(each.programs.alive for each in here), "a host left a process running")
        has_succeeded = any(attempt.has_succeeded for attempt in self.world.attempts)
        check(done.code or has_succeeded, "a host exited 0 of its own accord")

    def all_is_over(self):
        """Returns how it ended."""
        world, verdict = self.world, self.verdict
        check(not world.hub.is_alive, "the hub waits for ever")
        for attempt in world.attempts:
            processes = *attempt.supervisors.values(), *attempt.agents.values()
            check(not any(process.is_alive for process in processes), "a process is left")
        for command in world.hosts_hub.commands.values() if world.hosts_hub else ():
            check(not command.is_alive, "a host waits for ever")
        if not verdict:
            check({f.kill_hub, f.kill_agent} & set(world.struck), "there is no verdict")
            return "hub killed"
        if set(world.struck) <= set(f.HARMLESS):
            check(verdict.code == 0 and not world.hub.run.restarts, "a healthy job was ended")
        if set(world.struck) <= {f.host_comes, f.renew} and self.settings.exit_margin == inf:
            check(verdict.code == 0, "a healthy job did not come back from regrouping")
        return verdict.causes[0].kind if verdict.causes else "finished"

    def tell(self, process, events, orders):
        if self.kernel.story is not None:
            for verb, messages in ("hears", events), ("orders", orders):
                for rank, message in messages:
                    if not isinstance(
                        message, (p.Ping, p.Welcome, stages.Tick, stages.RecordCauses)
                    ):
                        self.kernel.tell(process, verb, message, f"(rank {rank})" * (rank >= 0))

    def _judge(self, attempt, verdict):
        attempt.is_judged, kind = True, verdict.causes[0].kind if verdict.causes else None
        check(attempt.first_kind in (None, kind), "the first cause was withdrawn")
        if verdict.code == 0:
            commands = [each.programs.command for each in attempt.supervisors.values()]
            finished = sum(command.has_finished for command in commands if command)
            check(finished == (1 if self.settings.serve else attempt.size), "a false success")
            check(verdict.status != "FAILED", "a failure has the code 0")
        check(attempt.busy_at <= self._bound(attempt), "it ended after its stated bound")
        return verdict

    def _judge_silence(self, run, attempt, verdict):
        if not any("did not answer" in words for words in verdict.left):
            return
        check(SILENCING & set(attempt.faults), "a rank that had answered was taken for silent")
        has_more = run.form.in_front and run.restarts < self.settings.max_restarts
        is_fitful = sum(map(attempt.faults.count, SILENCING)) > 1  # so neither clean nor lost
        is_final = is_fitful or run.is_told_to_stop or run.attempt.findings.has("setup-failed")
        has_failed = attempt.first_kind and verdict.status == "FAILED"
        check(is_final or not (has_more and has_failed), "a silence cost a restart")

    def _bound(self, attempt):
        """The manual's, and as much more as a fault took to be seen or held the parties up."""
        settings, count = self.settings, attempt.faults.count
        bound = settings.stop_timeout + settings.term_grace + 1 + NETWORK
        if self.world.habit == "saves" and not settings.serve:  # after our own TERM too
            bound += settings.checkpoint_timeout
        if attempt.signalled_at < inf:
            bound += attempt.signalled_at + settings.checkpoint_timeout
        else:
            notice_ends = attempt.hub.run.attempt.stop.noticed_at + settings.checkpoint_timeout
            is_orphaned = count(f.kill_guard) or count(f.kill_launcher)
            bound += max(attempt.failed_at, notice_ends if is_orphaned else 0)
        bound += f.BRIEFLY * (count(f.brief_freeze) + count(f.brief_cut))
        bound += 2 * settings.peer_timeout * sum(map(count, f.LONG))
        if count(f.hang):  # a notice lengthens the stall timeout
            bound += max(settings.checkpoint_timeout, settings.stall_timeout) * 1.1 + 2
        return bound + settings.startup_timeout * (not attempt.hub.run.attempt.roster.all_joined)
