"""A rank's processes, as the real driver would report them. They are models, but the real
rules say whether they wait, which of them are ended, and when a probe has failed.
"""

import signal
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.ending.ending import Ending
from rankguard_launcher.rules.ending.leftovers import SETTLE, AfterFailure, AfterSuccess, Outcome
from rankguard_launcher.rules.ending.saves import Saves
from rankguard_launcher.rules.probe import Probe
from rankguard_launcher.rules.waiting import Answers, Look, Seen, Waiting

LOOK_EVERY = 0.25  # seldom, so that a seed is quick


class Program:
    def __init__(self, role):
        self.role, self.state = role, "working"  # or saving, leaving, finalizing, or gone
        self.code = None
        self.is_ours = self.has_finished = False


class Shown:
    """A program, as /proc would show it. One that saves or works writes all the time."""

    parent, state = 0, "S"

    def __init__(self, program, pid, now):
        self.program, self.pid, self.key = program, pid, pid
        self.exiting = program.state == "dying"
        self._bytes = int(now * 2e6) * (program.state in ("saving", "works"))

    def input_pipe(self):
        return "pipe" * (self.program.state == "filters")

    def written(self):
        return self._bytes

    def nap(self):
        return None

    moved = written
    is_shell = is_cleaner = is_running = survives_term = has_connection = staticmethod(bool)
    has_unread_input, outputs, positions, writes, seconds = bool, set, set, int, int


class Programs:
    def __init__(self, supervisor):
        self.supervisor, self.attempt = supervisor, supervisor.attempt
        self.world, self.kernel = self.attempt.world, supervisor.kernel
        self.rng, self.settings = self.kernel.rng, self.world.settings
        self.by_role, self.say = {}, supervisor.hear
        self.proceeds, self.signum = 0, 0
        self.waiting, self.ending, self.timers = None, None, {}
        self.death_takes, self.gone_at = 0, -inf  # of a process that holds the GPU
        self.probes = Probe(self.settings, 0)
        self.is_ending = self.is_clean = self.must_drain = False

    @property
    def command(self):
        return self.by_role.get(self.settings.command_role)

    @property
    def alive(self):
        return [program for program in self.by_role.values() if program.state != "gone"]

    def obey(self, order):
        if act := getattr(self, f"on_{type(order).__name__}", None):
            act(order)

    @property
    def deadline(self):
        return min(self.timers.values(), default=inf)

    def later(self, delay, act):
        """By the agent's clock, so nothing is done while the agent is frozen or dead."""
        agent = self.supervisor.agent
        self.timers[act] = agent.now + delay
        agent._wake_at(self.kernel.now + delay)

    def run_timers(self, now):
        for act in [act for act, at in self.timers.items() if at <= now]:
            del self.timers[act]
            act(now)

    def shown(self, now):
        everyone = enumerate(self.by_role.values(), 1)
        shown = [Shown(one, pid, now) for pid, one in everyone if one.state != "gone"]
        if self.kernel.now < self.gone_at:
            (dying := Program("dying")).state = "dying"
            shown.append(Shown(dying, 99, now))
        return shown

    def probe(self, *statuses):
        for status in statuses:
            if failure := self.probes.judge(self.kernel.now, status, ""):
                self.say(failure)

    # What becomes of programs

    def end(self, program, code, only_if=None, **facts):
        if program.state == "gone" or (only_if and program.state != only_if):
            return
        program.state, program.code = "gone", code
        if program.role != "leftover":
            self.say(
                p.Ended(program.role, code, f"exited with {code}", ours=program.is_ours, **facts)
            )
        if program is self.command and self.world.leftover and not self.is_ending:
            self.by_role["leftover"] = leftover = Program("leftover")
            leftover.state = self.world.leftover
            if leftover.state != "idles":
                self.kernel.after(self.rng.random() * 3, self.end, leftover, 0)
        if code and program.role == "rank" and not (code == 3 and program.has_finished):
            self.attempt.break_world()
        if self.ending:
            self.later(0, self._look)

    def finish(self, program):
        """A program whose peer has died waits for it for ever."""
        if program.state == "working" and not self.attempt.is_broken:
            program.has_finished = True
            self.end(program, 0)

    def raise_in(self, program):
        """Python runs its exit handlers, and then waits in MPI_Finalize."""

        def finalize():
            if program.state == "leaving":
                program.state = "finalizing"
                self._report_waiting()
                if self.is_ending or self.signum or program.role == "task":
                    self.end(program, 1)

        program.state = "leaving"
        self.attempt.break_world(in_silence=True)
        if program.role == "task":
            self.say(p.Ended("task", 1, "raised", gone=False))
        else:
            self.say(p.Failing(1, "raised", "", by_peer=False, own=True))
        self.kernel.after(self.rng.choice([0.01, 0.01, 2, 45]), finalize)

    def stumble(self):
        """A program fails behind its wrapper, which tries again."""
        self.say(p.Failing(1, "raised", "", by_peer=False, own=False))
        self.kernel.after(self.rng.random(), self.say, p.WrapperWentOn())

    def feel_break(self, in_silence):
        self._report_waiting()
        if not self.settings.serve and self.command and not in_silence and self.rng.random() < 0.3:
            self.kernel.after(self.rng.random() / 50, self._die_of_peer)

    def kill(self, why):
        self.is_ending = True
        for program in self.alive:
            self.world.promises.program_is_ended(self, program, why)
            self.end(program, 137)

    def _die_of_peer(self):
        self.end(
            self.command, 1, only_if="working", by_peer=True, timed_out=self.rng.random() < 0.3
        )

    def _beat(self):
        if self.command.state == "working" and not (self.attempt.is_broken or self.is_ending):
            self.say(p.Progress(True, True, "" if self.settings.serve else p.OUTPUT))
            self.kernel.after(self.settings.stall_timeout * 0.4, self._beat)

    def _report_waiting(self):
        if self.waiting and "rank" in self.by_role and self.attempt.is_broken:
            self.later(0, self._sample)

    def _sample(self, now):
        """Until the rules have come to the truth, after which no look would change them."""
        if waiting := self.waiting:
            truth = {"working": p.IN_MPI, "finalizing": p.AT_BARRIER}.get(
                self.by_role["rank"].state
            )
            seen, before = Seen.IN_MPI if truth == p.IN_MPI else Seen.ELSEWHERE, waiting.state
            waiting.judge(Look(seen, truth == p.AT_BARRIER), now)
            if waiting.state != before:
                self.say(p.Waiting(waiting.state))
            if waiting.state != (truth or ""):
                self.later(waiting.pause, self._sample)

    def _await_leftovers(self, now):
        if self.ending:
            return
        if self.alive and self.after_success.judge(self.shown(now), False, now) is Outcome.WAIT:
            self.say(p.NeedsTime(SETTLE, is_unfinished=True))
            self.later(2 * LOOK_EVERY, self._await_leftovers)
        else:
            self._end(now, now + self.settings.stop_timeout)

    def _end(self, now, deadline, leftovers=None):
        self.gone_at = self.kernel.now + self.death_takes
        running = [one for one in self.shown(now) if one.program.role != "leftover"]
        saves = Saves(now, now + self.settings.checkpoint_timeout * (not self.settings.serve))
        self.ending = Ending(now, self.settings.term_grace, deadline, running, leftovers, saves)
        self.asked_at = -inf
        self._look(now)

    def _look(self, now):
        everything, ending = self.shown(now), self.ending
        leaving = [one.pid for one in everything if one.program.state == "leaving"]
        for process, signum in ending.look(now, everything, leaving):
            if signum in (signal.SIGTERM, signal.SIGKILL) and not process.exiting:
                self._signal(process.program, signum)
        needs, is_late = SETTLE * bool(ending.dying or ending.saves.go_on(now)), ending.dying
        if (ending.spares_some or is_late) and (
            self.asked_at == -inf or (needs and now >= self.asked_at + 1)
        ):
            self.asked_at = now
            self.say(p.NeedsTime(needs))
        if self.alive or (self.kernel.now < self.gone_at and not ending.gives_up):
            self.later(LOOK_EVERY if now > self.ended_at + 0.1 else 0.06, self._look)
        elif not self.is_clean:
            self.is_clean = True
            stuck = ("a process",) * (self.kernel.now < self.gone_at)
            self.say(p.CleanedUp([], stuck=stuck, unusable="".join(stuck)))

    def _signal(self, program, signum):
        self.world.promises.program_is_ended(self, program, f"our {signum.name}")
        habit = self.world.habit if program is self.command and signum == signal.SIGTERM else "dies"
        if habit == "saves" and program.state == "working":
            self._save(143)
        elif habit != "is deaf" and not (habit == "saves" and program.state == "saving"):
            self.kernel.after(0.01 * (signum == signal.SIGTERM), self.end, program, 128 + signum)

    def _save(self, code):
        def saved():
            command.has_finished = command.state == "saving"
            self.end(command, code, only_if="saving")

        command = self.command
        command.state = "saving"
        self.kernel.after(self.rng.random() * self.settings.checkpoint_timeout * 0.6, saved)

    # Orders

    def on_Start(self, _):
        self.world.promises.rank_starts(self.attempt, self.supervisor.host)
        each = not self.settings.serve
        for role in ["rank"] if each or self.supervisor.number else ["rank", "task"]:
            self.by_role[role] = Program(role)
        self.kernel.after(
            self.rng.random() / 5, self.say, p.Ready() if each else p.EnteredMpiInit()
        )
        if self.command:
            takes = self.world.work_takes * self.rng.choice([1, 1, 1.5])
            self.kernel.after(takes, self.finish, self.command)
            if not each:
                self.say(p.Connected())
            if self.settings.stall_timeout < inf:
                self._beat()

    def on_Proceed(self, _):
        self.proceeds += 1
        self.say(p.FinishedMpiInit() if self.proceeds == 1 else p.Ready())
        if self.must_drain:
            self.on_Drain(None)

    def on_Drain(self, _):
        self.must_drain = True
        if self.proceeds == 2 and not self.attempt.is_broken:
            self.say(p.Idle())

    def on_StopServers(self, _):
        self.say(p.Ended("helper", 0))
        for supervisor in self.attempt.supervisors.values():
            if server := supervisor.programs.by_role.get("rank"):
                self.kernel.after(self.rng.random() / 10, supervisor.programs.finish, server)

    def on_FailBatch(self, order):
        if self.command.state == "working":
            self.say(p.BatchSeen(order.batch))
            if self.attempt.is_broken:
                self.end(self.command, 1, batch=order.batch)

    def on_LoseWorld(self, _):
        if self.is_ending:
            self._ending_now()
        if "task" in self.by_role and self.rng.random() < 0.7:
            self.kernel.after(self.rng.random(), self.end, self.command, 1, "working")

    def on_RollCall(self, order):
        self.say(p.RollCallAnswer(order.for_hint))

    def on_Watch(self, order):
        self.waiting = Waiting(Answers(), self.supervisor.agent.now) if order.on else None
        self._report_waiting()

    def on_FreezeStep(self, _):
        self.say(p.StepFrozen(self.rng.randrange(3), heard=self.world.habit == "saves"))

    def on_StopAt(self, _):
        can_save = self.command and self.command.state == "working" and not self.attempt.is_broken
        if can_save and self.world.habit == "saves" and not self.signum:
            self.say(p.NoticeHeeded())
            self._save(self.rng.choice([0, 3]) if self.settings.ok_after_notice else 0)

    def on_Deliver(self, order):
        if self.is_ending:
            self._ending_now()
            return
        self.signum = order.signum
        if self.command and self.command.state == "working":
            if self.world.habit == "saves":
                self._save(self.rng.choice([0, 128 + order.signum]))
            elif self.world.habit == "dies":
                self.end(self.command, 128 + order.signum)
        elif self.command and self.command.state == "finalizing":
            self.end(self.command, 128 + order.signum)

    def on_Terminate(self, order):
        if self.is_ending:
            return
        self.is_ending, self.waiting = True, None
        self.ended_at = now = self.supervisor.agent.now
        has_succeeded = all(
            one.code == 0 for one in self.by_role.values() if one.role != "leftover"
        )
        for program in self.alive:
            program.is_ours = True
        if order.has_succeeded and has_succeeded:
            self.after_success = AfterSuccess(self.settings.stop_timeout, now)
            self._await_leftovers(now)
        else:
            self._end(now, now + order.patience, AfterFailure(now, now + order.patience, False))

    def on_ShortenGrace(self, _):
        self._ending_now().shorten_grace(self.supervisor.agent.now, self.settings.cut_off_grace)
        self.later(0, self._look)

    def on_Kill(self, _):
        self._ending_now().kill(self.supervisor.agent.now)
        self.later(0, self._look)

    def _ending_now(self):
        self.on_Terminate(p.Terminate())
        if not self.ending:
            self._end(self.supervisor.agent.now, self.supervisor.agent.now)
        return self.ending
