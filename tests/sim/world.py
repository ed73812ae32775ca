"""One seed's job, its faults, and the promises that it must keep all the same."""

import random
import signal
from math import inf

from kernel import Kernel
from parties import HostAgent, Hub, Supervisor

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.state import Form

HARMLESS = ("brief freeze", "brief cut", "stumble", "handled batch", "notice")
OF_PROGRAMS = ("exit", "raise", "hang", "failed batch", "probe")
OF_OURS = ("kill supervisor", "kill guard", "kill agent", "kill hub", "kill launcher")
SILENT = ("long freeze", "long cut", "hang")
SIGNALS = ("signal", "signal", "signal to all", "stop command", "second Ctrl-C")
FAULTS = (*HARMLESS, *OF_PROGRAMS, *OF_PROGRAMS, *OF_OURS, *SILENT, *SIGNALS)
# A fault strikes at a random time, or just after the hub has come to one of these stages.
MOMENTS = ("Joining", "Running", "Saving", "Stopping", "Ending", "Dismissing", "Pausing")
BRIEFLY, NETWORK = 1.0, 0.5
END_OF_TIME = 2000


class Broken(AssertionError):
    pass


def check(condition, promise):
    if not condition:
        raise Broken(promise)


class Attempt:
    """The launcher, and what it has started."""

    def __init__(self, world, hub):
        self.world, self.hub, self.kernel = world, hub, world.kernel
        self.supervisors, self.agents, self.faults = {}, {}, []
        self.has_succeeded = self.is_broken = self.is_killed = self.launcher_is_gone = False
        self.failed_at = self.signalled_at = inf
        self.began_at, self.first_kind, self.save_ends = self.kernel.now, None, inf
        for rank in range(world.size):
            if rank == 0 and not world.form.in_front:
                self._start(rank)
            else:
                self.kernel.after(self.kernel.rng.random() / 3, self._start, rank)

    def agent_of(self, host):
        if host == self.hub.host or self.world.per_host == 1:
            return None
        if not (host in self.agents and self.agents[host].is_alive):
            self.agents[host] = HostAgent(self, host)
        self.agents[host].callers += 1
        return self.agents[host]

    def break_world(self, in_silence=False):
        if not self.is_broken:
            self.is_broken = True
            for supervisor in self.supervisors.values():
                supervisor.programs.feel_break(in_silence)

    def supervisor_left(self, supervisor):
        end = supervisor.rules.stage.end
        check(not supervisor.programs.alive, f"{supervisor} left a process running")
        check(end.code or self.has_succeeded, f"{supervisor} exited 0 of its own accord")
        self._remove(supervisor)

    def kill(self, supervisor, why):
        """Its guard ends its processes."""
        supervisor.programs.kill(why)
        self._remove(supervisor)
        if supervisor.twin:
            supervisor.twin.exit()

    def kill_all(self, why):
        """As a launcher does when it is ended. It cannot reach a host that is cut off."""
        self.is_killed = True
        cut = {host for host, until in self.kernel.cut_until.items() if until > self.kernel.now}
        for process in (*self.supervisors.values(), *self.agents.values()):
            if process.host == self.hub.host or not cut & {process.host, self.hub.host}:
                self.kill(process, why) if isinstance(process, Supervisor) else process.exit()

    def lose_launcher(self, code):
        if not self.launcher_is_gone and self.hub.attempt is self and self.world.form.in_front:
            self.launcher_is_gone = True
            self.hub.hear(p.LauncherExited("srun", code)), self.hub.hear(stages.LauncherGone())

    def _start(self, rank):
        if not self.is_killed:
            self.supervisors[rank] = Supervisor(self, rank, f"host{rank // self.world.per_host}")

    def _remove(self, supervisor):
        supervisor.exit()
        everyone = self.supervisors.values()
        if len(everyone) == self.world.size and not any(each.is_alive for each in everyone):
            self.kernel.after(0.01, self.lose_launcher, 0)


class World:
    def __init__(self, seed, story=None):
        self.rng = rng = random.Random(seed)
        self.kernel = Kernel(rng, story)
        self.per_host = rng.choice([1, 1, 2])
        self.size = self.per_host * rng.choice([1, 2, 2, 3 if self.per_host == 1 else 2])
        in_front = rng.random() < 0.6
        host = rng.choice(["login", "host0"]) if in_front else "host0"
        self.form = Form(host, None if in_front else self.size, "srun" if in_front else "")
        self.settings = Settings(
            each=rng.random() < 0.6,
            stop_timeout=rng.choice([8, 60]),
            shutdown_grace=4,
            term_grace=rng.choice([0.5, 3]),
            checkpoint_timeout=rng.choice([6, 20]),
            startup_timeout=10,
            peer_timeout=rng.choice([16, 40]),
            stall_timeout=rng.choice([inf, inf, 8]),
            max_restarts=rng.choice([0, 1, 2]) * in_front,
            requeue=rng.choice([0, 0, 1]),
            exit_margin=rng.choice([inf] * 7 + [5]),
        )
        self.habit = rng.choice(["saves", "saves", "dies", "is deaf"])
        self.work_takes, self.time_left = rng.choice([0.1, 2, 2, 5]), 5 + rng.random() * 4
        self.tracker_takes = rng.choice([0, 0, 0.5])
        self.attempts, self.verdicts, self.struck = [], [], []
        self.hubs, self.waiting, self.stage = [], [], None
        self.is_told_to_stop = self.is_stopped_by_user = self.was_requeued = False
        self.kernel.tell("the job", self.form, f"{self.size} ranks that {self.habit}")
        self.kernel.tell("the job", vars(self.settings))
        for number, fault in enumerate(rng.choices(FAULTS, k=rng.choice([1, 2, 2, 3, 4, 5]))):
            if fault == "hang" and self.settings.stall_timeout == inf:
                continue  # nothing would end that job
            if number == 0 or rng.random() < 0.4:
                self.kernel.after(
                    self.tracker_takes + rng.random() * (self.work_takes + 0.4), self.strike, fault
                )
            else:
                self.waiting.append((rng.choice(MOMENTS), fault))
        self.hubs.append(Hub(self, self.form))

    @property
    def hub(self):
        return self.hubs[-1]

    def play(self):
        """Returns how it ended."""
        check(self.kernel.run(END_OF_TIME), "the job never ended")
        check(not self.hub.is_alive, "the hub waits for ever")
        for attempt in self.attempts:
            for process in (*attempt.supervisors.values(), *attempt.agents.values()):
                check(not process.is_alive, f"{process} is left")
        if len(self.verdicts) < len(self.hubs):
            check({"kill hub", "kill supervisor"} & set(self.struck), "there is no verdict")
            return "hub killed"
        verdict = self.verdicts[-1]
        if set(self.struck) <= set(HARMLESS):
            check(verdict.code == 0 and verdict.status != "FAILED", "a healthy job was ended")
        return verdict.causes[0].kind if verdict.causes else "finished"

    def launch(self, hub):
        is_restart = hub.attempt is not None
        check(not (is_restart and self.is_told_to_stop), "it restarted after a signal or notice")
        check(hub.run.restarts <= self.settings.max_restarts, "it restarted too often")
        self.attempts.append(Attempt(self, hub))
        return self.attempts[-1]

    # Faults

    def strike(self, fault):
        hub, rng, kernel = self.hub, self.rng, self.kernel
        attempt = hub.attempt
        ranks = [each for each in attempt.supervisors.values() if each.is_alive] if attempt else []
        if not hub.is_alive or not (ranks or fault in ("signal", "notice", "stop command")):
            return
        victim = rng.choice(ranks) if ranks else None
        kernel.tell("FAULT", fault, f"({victim})")
        if getattr(self, fault.replace(" ", "_").replace("-", "_").lower() + "_")(victim) is False:
            return
        self.struck.append(fault)
        if attempt:
            attempt.faults.append(fault)
            if fault in SIGNALS:
                attempt.signalled_at = min(attempt.signalled_at, kernel.now)
            elif fault not in HARMLESS:
                attempt.failed_at = min(attempt.failed_at, kernel.now)

    def _working(self, victim):
        programs = [each for each in victim.programs.alive if each.state == "working"]
        return self.rng.choice(programs) if programs and not victim.programs.is_ending else None

    def _any_process(self, victim):
        agent = victim.attempt.agents.get(victim.host)
        return self.rng.choice([victim, self.hub, agent or victim])

    def _to_rankguard(self, victim, event):
        in_front = self.form.in_front and self.rng.random() < 0.7
        (self.hub if in_front or not victim else victim).hear(event)

    def exit_(self, victim):
        program = self._working(victim)
        return bool(program) and victim.programs.end(program, self.rng.choice([1, 7, 137]))

    def raise_(self, victim):
        command = victim.programs.command
        return bool(command and command is self._working(victim)) and victim.programs.raise_in(
            command
        )

    def hang_(self, victim):
        return victim.programs.command is not None and victim.attempt.break_world(in_silence=True)

    def stumble_(self, victim):
        return bool(self.settings.each and self._working(victim)) and victim.programs.stumble()

    def handled_batch_(self, victim):
        first = victim.attempt.supervisors.get(0)
        if self.settings.each or victim.programs.proceeds < 2 or not first.programs.proceeds == 2:
            return False
        if (
            first.programs.command.state != "working"
            or self.work_takes < 2
            or "handled batch" in self.struck
        ):
            return False
        first.hear(p.BatchSeen("1.1")), victim.hear(p.BatchFailed("1.1", "Error", True))
        return first.hear(p.BatchDrained("1.1"))

    def failed_batch_(self, victim):
        first = victim.attempt.supervisors.get(0)
        if self.settings.each or victim.programs.proceeds < 2 or not first.programs.command:
            return False
        if first.programs.command.state != "working" or not self._working(victim):
            return False
        victim.attempt.break_world(in_silence=True)
        return victim.hear(p.BatchFailed("1.2", "Error", True))

    def probe_(self, victim):
        victim.hear(p.Failed("probe-failed", 122, "ill"))

    def notice_(self, victim):
        self._to_rankguard(victim, p.Noticed("USR1 was received", signal.SIGUSR1))

    def signal_(self, victim):
        self._to_rankguard(victim, p.Signalled(signal.SIGTERM))

    def signal_to_all_(self, victim):
        for process in (self.hub, *victim.attempt.supervisors.values()):
            self.kernel.after(self.rng.random() / 20, process.hear, p.Signalled(signal.SIGTERM))

    def stop_command_(self, _):
        self.hub.hear(stages.StopCommand()), self.hub.hear(p.Signalled(signal.SIGTERM))

    def second_ctrl_c_(self, victim):
        self.hub.hear(p.Signalled(signal.SIGINT))
        self.kernel.after(self.rng.random(), self.hub.hear, p.Signalled(signal.SIGINT, again=True))

    def kill_supervisor_(self, victim):
        victim.attempt.kill(victim, "a fault")

    def kill_guard_(self, victim):
        self._to_rankguard(victim, p.Lost("rankguard itself was killed", reachable=True))

    def kill_agent_(self, victim):
        agent = victim.attempt.agents.get(victim.host)
        return bool(agent and agent.is_alive) and agent.exit()

    def kill_hub_(self, victim):
        """In front, its guard gives the ranks time to end by themselves."""
        hub, settings = self.hub, self.settings
        if hub.twin:
            return victim.attempt.kill(hub.twin, "a fault")
        hub.exit()
        patience = settings.checkpoint_timeout if hub.run.job.stop.signum else settings.term_grace
        return self.kernel.after(patience, victim.attempt.kill_all, "the hub's guard")

    def kill_launcher_(self, victim):
        if self.rng.random() < 0.5 and self.form.in_front:
            victim.attempt.kill_all("a fault")
        return self.form.in_front and victim.attempt.lose_launcher(137)

    def brief_freeze_(self, victim):
        self._any_process(victim).freeze(self.rng.random() * BRIEFLY)

    def long_freeze_(self, victim):
        self._any_process(victim).freeze(self.settings.peer_timeout * self.rng.uniform(0.3, 2))

    def brief_cut_(self, victim):
        self._cut(victim.host, self.rng.random() * BRIEFLY)

    def long_cut_(self, victim):
        self._cut(
            victim.host, self.rng.choice([inf, self.settings.peer_timeout * self.rng.random() * 2])
        )

    def _cut(self, host, seconds):
        cut = self.kernel.cut_until
        cut[host] = max(cut.get(host, 0), self.kernel.now + seconds)

    # What the parties do

    def observe_hub(self, hub, events, orders):
        run, attempt = hub.run, hub.attempt
        self._tell(hub, events, orders)
        for rank, event in events:
            if isinstance(event, (p.Signalled, p.Noticed)):
                self.is_told_to_stop |= rank == HUB or not hub.exit_order
            self.is_stopped_by_user |= isinstance(event, stages.StopCommand)
        for _, order in orders:
            match order:
                case stages.Note(verdict) if attempt:
                    attempt.first_kind = attempt.first_kind or verdict.causes[0].kind
                case stages.EndAttempt(verdict) | stages.Record(verdict):
                    self._judge(attempt, verdict, is_last=isinstance(order, stages.Record))
                case p.Exit(code):
                    attempt.has_succeeded = code == 0
                case stages.Requeue():
                    is_due = self.verdicts[-1].status == "KILLED" and not self.is_stopped_by_user
                    check(is_due, "it was requeued after a failure, a success or a stop command")
        stage = type(run.job.stage if isinstance(run.stage, stages.Attempting) else run.stage)
        if stage is not self.stage:
            self.stage = stage
            if stage.__name__ == "Saving":
                attempt.save_ends = self.kernel.now + self.settings.checkpoint_timeout
            for pair in [pair for pair in self.waiting if pair[0] == stage.__name__]:
                self.waiting.remove(pair)
                self.kernel.after(self.rng.random() ** 3, self.strike, pair[1])
        if attempt and stage.__name__ not in ("Pausing", "Recording", "Requeueing", "Done"):
            attempt.busy_at = self.kernel.now

    def observe_rank(self, supervisor, events, orders):
        self._tell(
            supervisor,
            [pair for pair in events if pair[0] != HUB],
            [pair for pair in orders if pair[0] != HUB],
        )

    def observe_start(self, programs):
        for earlier in self.attempts[:-1]:
            for old in earlier.supervisors.values():
                # Nothing can end the rank of a frozen supervisor on a host that is cut off.
                if old.programs.alive and "long freeze" not in earlier.faults:
                    raise Broken(f"{old} of an earlier attempt runs beside its replacement")

    def observe_end(self, programs, program, code):
        self.kernel.tell(programs.supervisor, f"its {program.role} ends with {code}")

    def observe_kill(self, programs, program, why):
        attempt, faults = programs.attempt, set(programs.attempt.faults)
        self.kernel.tell(programs.supervisor, f"its {program.role} is ended by {why}")
        if program.state == "saving" and programs.signum and why != "a fault":
            # The manual's exceptions, and delays that use the time up.
            excuses = {"second Ctrl-C", "probe", "kill guard", "long freeze", "long cut"}
            is_due = self.kernel.now < attempt.save_ends < inf and not faults & excuses
            check(not is_due, f"the save of {programs.supervisor} was cut by {why}")

    def hub_is_done(self, hub):
        hub.exit()
        if not self.form.in_front and hub.attempt:
            self.kernel.after(END_OF_TIME / 4, hub.attempt.kill_all, "the scheduler")
        is_due = self.verdicts[-1].status == "KILLED" and not self.is_stopped_by_user
        if is_due and self.settings.requeue and not self.was_requeued:
            self.was_requeued = True
            self.kernel.after(END_OF_TIME / 3, self._run_again)

    def _run_again(self):
        self.kernel.tell("the scheduler", "runs the job again")
        self.kernel.cut_until.clear()
        self.is_told_to_stop, self.stage, self.struck = False, None, []
        self.hubs.append(Hub(self, self.form))

    def _judge(self, attempt, verdict, is_last):
        if is_last:
            check(len(self.verdicts) < len(self.hubs), "there are two verdicts")
            self.verdicts.append(verdict)
        kind = verdict.causes[0].kind if verdict.causes else None
        check(attempt.first_kind in (None, kind), "the first cause was withdrawn")
        commands = [c for each in attempt.supervisors.values() if (c := each.programs.command)]
        is_whole = len(commands) == (self.size if self.settings.each else 1)
        if verdict.code == 0:
            check(is_whole and all(c.has_finished for c in commands), "a false success")
            check(verdict.status != "FAILED", "a failure with the code 0")
        check(attempt.busy_at <= self._bound(attempt), "it ended after its stated bound")

    def _bound(self, attempt):
        settings, faults = self.settings, attempt.faults
        begins = attempt.signalled_at if attempt.signalled_at < inf else attempt.failed_at
        waits = settings.stop_timeout + settings.term_grace + 1 + NETWORK
        waits += settings.checkpoint_timeout * (attempt.signalled_at < inf)
        waits += BRIEFLY * (faults.count("brief freeze") + faults.count("brief cut"))
        waits += (
            2 * settings.peer_timeout * (faults.count("long freeze") + faults.count("long cut"))
        )
        if {"hang", "long freeze", "long cut"} & set(faults):
            waits += max(settings.checkpoint_timeout, 8) * 1.1 + 2
        if len(attempt.supervisors) < self.size or not attempt.hub.run.job.roster.all_joined:
            waits += settings.startup_timeout
        return begins + waits

    def _tell(self, process, events, orders):
        if self.kernel.story is not None:
            for verb, messages in ("hears", events), ("orders", orders):
                for rank, message in messages:
                    if not isinstance(message, (p.Beat, p.Welcome, stages.Tick)):
                        party = f"(rank {rank})" if rank >= 0 else ""
                        self.kernel.tell(process, verb, message, party)
