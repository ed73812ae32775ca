"""What must hold whatever befalls a job. It watches the parties, and tells their story."""

from math import inf

import faults as f

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.rules.ending.ending import DEATH_WAIT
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
        self.is_end_agreed = self.is_recorded_by_a_host = False
        self.spares = set()  # those that were ready when the last fault struck
        self.hosts, self.last_came_at = set(), 0  # of all that have come, spares too
        self.hosts_with_term = inf  # how many had come when all got TERM

    def attempt_begins(self, hub):
        is_over = (hub.attempt and hub.is_told_to_stop) or self.is_end_agreed
        check(not is_over, "it restarted after a signal or notice")
        run, struck = hub.run, self.world.struck
        is_within = run.restarts - run.regroupings <= self.settings.max_restarts
        check(is_within or self.settings.restart_window < inf, "it restarted too often")
        changes = sum(fault in (*f.OF_HOSTS, *f.LONG, *f.AGAINST_US, f.term) for fault in struck)
        changes += len(self.world.commands) > self.hosts_with_term  # a latecomer has had no TERM
        check(
            run.regroupings <= 2 * changes * self.settings.hub_may_move + struck.count(f.renew),
            "it regrouped for no reason",
        )

    def fault_strikes(self, fault):
        run, attempt = self.world.hub.run, self.world.hub.attempt
        if fault is f.term_to_all:
            self.hosts_with_term = min(self.hosts_with_term, len(self.world.commands))
        if fault is not f.brief_cut and attempt and run.attempt.roster.all_joined:
            is_settled = len(run.present) > 2 and self.kernel.now > self.last_came_at + NETWORK
            self.spares = run.spares - {*attempt.names} if is_settled else set()

    def rank_starts(self, attempt, host):
        for other in self.world.attempts:
            is_same_run = other is not attempt and other.hub is attempt.hub
            if is_same_run and {*other.faults} <= {f.slow_death, *f.HARMLESS}:
                here = (old.programs for old in other.supervisors.values() if old.host == host)
                check(all(old.gone_at <= self.kernel.now for old in here), "its GPU was not free")
            # Nothing can end the rank of a frozen supervisor on a host that is cut off.
            if other is not attempt and f.long_freeze not in other.faults:
                is_running = any(old.programs.alive for old in other.supervisors.values())
                check(not is_running, "an earlier attempt's rank runs beside this one's")

    def _ends_the_job(self, hub, event):
        """TERM need not, where the job may be able to do without a host."""
        world, form = self.world, hub.run.form
        has_room = form.is_elastic or world.spares or f.host_comes in world.struck or world.hubs[1:]
        is_term = isinstance(event, p.Signalled) and event.signum == 15
        return hub.is_stopped_by_user or not (is_term and has_room and self.settings.hub_may_move)

    def hub_steps(self, hub, events, orders):
        attempt = hub.attempt
        self.tell(hub, events, orders)
        for rank, event in events:
            if isinstance(event, (p.Signalled, p.Noticed)):
                is_heard = rank == HUB or not hub.exit_order
                hub.is_told_to_stop |= is_heard and self._ends_the_job(hub, event)
            elif isinstance(event, stages.HostsChanged):
                names = {name for name, *_ in event.hosts}
                self.last_came_at = self.kernel.now if names - self.hosts else self.last_came_at
                self.hosts |= names
            elif isinstance(event, stages.EndAgreed):
                self.is_end_agreed |= event.holds and hub.run.is_told_to_stop
            elif isinstance(event, stages.StopCommand):
                hub.is_stopped_by_user |= not hub.is_recorded
            elif isinstance(event, stages.Recorded):
                hub.is_recorded = True
        for _, order in orders:
            match order:
                case stages.RecordCauses(verdict) if attempt:
                    attempt.first_kind = attempt.first_kind or verdict.causes[0].kind
                case p.Deliver():
                    if (
                        hub.run.is_growing or hub.run.leaving
                    ):  # that TERM has the checkpoint timeout too
                        attempt.signalled_at = min(attempt.signalled_at, self.kernel.now)
                    attempt.save_ends = hub.run.attempt.stop.save_ends + hub.lag
                case p.Exit(code) if attempt:
                    attempt.has_succeeded = code == 0
                case stages.EndAttempt(verdict) if attempt:
                    self._judge(attempt, verdict)
                case stages.Record(verdict):
                    check(not hub.verdict, "there are two verdicts")
                    hub.verdict = self._judge(attempt, verdict) if attempt else verdict
                    self._judge_silence(hub.run, attempt, verdict)
                case stages.Requeue():
                    is_of_hosts = hub.verdict.causes[0].kind in ("node-lost", "probe-failed")
                    is_of_hosts |= "hardware fault" in hub.verdict.causes[0].message
                    is_cut_short = hub.verdict.status == "KILLED" or hub.run.is_told_to_stop
                    may_requeue = (is_cut_short or is_of_hosts) and not hub.is_stopped_by_user
                    check(may_requeue, "it was requeued, though not cut short by others")
        is_busy = isinstance(hub.run.stage, (stages.Attempting, stages.Sweeping))
        if attempt and is_busy and not attempt.is_judged:  # a sweep may follow a restart's delay
            attempt.busy_at = self.kernel.now

    def program_is_ended(self, programs, program, why):
        attempt = programs.attempt
        self.kernel.tell(programs.supervisor, f"its {program.role} is ended by {why}")
        if program.state == "saving" and programs.signum and why != "a fault":
            has_time = self.kernel.now < attempt.save_ends - NETWORK
            # With another hub to come, only a save that ends the job may outlast the last hub.
            is_hub_lost = not attempt.hub.is_alive and not programs.supervisor.rules.is_last_attempt
            has_time &= not (is_hub_lost and self.settings.hub_may_move)
            check(not has_time or MAY_CUT_A_SAVE & set(attempt.faults), f"{why} cut a save")

    def supervisor_leaves(self, supervisor):
        check(not supervisor.programs.alive, "a supervisor left a process running")
        is_told = supervisor.attempt.has_succeeded
        check(supervisor.rules.stage.end.code or is_told, "a supervisor exited 0 of its own accord")

    def host_has_swept(self, command):
        ranks = command.attempt.supervisors.values() if command.attempt else ()
        here = [each for each in ranks if each.host == command.host]
        check(not any(each.programs.alive for each in here), "a host left a process running")

    def host_leaves(self, command, done):
        has_succeeded = any(attempt.has_succeeded for attempt in self.world.attempts)
        check(done.code or has_succeeded, "a host exited 0 of its own accord")

    def all_is_over(self):
        """Returns how it ended."""
        world = self.world
        verdict = next((hub.verdict for hub in reversed(world.hubs) if hub.verdict), None)
        check(not any(hub.is_alive for hub in world.hubs), "the hub waits for ever")
        for attempt in world.attempts:
            processes = *attempt.supervisors.values(), *attempt.agents.values()
            check(not any(process.is_alive for process in processes), "a process is left")
        for command in world.commands.values():
            check(not command.is_alive, "a host waits for ever")
        self._judge_single_loss(verdict)
        if not verdict:
            has_died = {f.kill_hub, f.kill_agent, f.host_dies} & set(world.struck)
            has_died = has_died or ({f.split, f.long_cut} & set(world.struck) and world.commands)
            check(has_died or self.is_recorded_by_a_host, "there is no verdict")
            return "hub killed"
        if set(world.struck) <= set(f.HARMLESS):
            check(verdict.code == 0 and not world.hub.run.restarts, "a healthy job was ended")
        if set(world.struck) <= {f.host_comes, f.renew} and self.settings.exit_margin == inf:
            check(verdict.code == 0, "a healthy job did not come back from regrouping")
        return verdict.causes[0].kind if verdict.causes else "finished"

    def _judge_single_loss(self, verdict):
        """With a restart, three hosts and a healthy spare, a job outlives any one host."""
        world, settings = self.world, self.settings
        losses = [fault for fault in world.struck if fault is not f.brief_cut]
        is_single = losses in ([f.host_dies], [f.host_is_preempted], [f.kill_hub])
        has_spare = self.spares - world.ill_hosts
        is_able = settings.hub_may_move and settings.max_restarts and not settings.max_failed_starts
        if is_single and has_spare and is_able and settings.exit_margin == inf:
            has_succeeded = any(
                hub.run.attempt.is_ending and not hub.run.attempt.findings.causes
                for hub in world.hubs
            )
            # A TERM that cuts the wait for leftovers short is reported, and leaves nothing to redo.
            has_succeeded |= bool(verdict) and [fate for fate, _ in verdict.fates] == ["exited 0"]
            check(has_succeeded or (verdict and verdict.code == 0), "one host's loss ended the job")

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
        has_more = run.form.in_front and run.has_more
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
        bound += (DEATH_WAIT + 1) * bool(count(f.slow_death))
        bound += f.BRIEFLY * (count(f.brief_freeze) + count(f.brief_cut))
        bound += 2 * settings.peer_timeout * sum(map(count, f.LONG))
        if count(f.hang):  # a notice lengthens the stall timeout
            bound += max(settings.checkpoint_timeout, settings.stall_timeout) * 1.1 + 2
        return bound + settings.startup_timeout * (not attempt.hub.run.attempt.roster.all_joined)
