"""A rank's processes, as the real driver would report them. These are models, and no rules."""

from math import inf

from rankguard_launcher.model import protocol as p


class Program:
    def __init__(self, role):
        self.role, self.state = role, "working"  # or saving, leaving, finalizing, or gone
        self.code = None
        self.is_ours = self.has_finished = False


class Programs:
    def __init__(self, supervisor):
        self.supervisor, self.attempt = supervisor, supervisor.attempt
        self.world, self.kernel = self.attempt.world, supervisor.kernel
        self.rng, self.settings = self.kernel.rng, self.world.settings
        self.by_role, self.say = {}, supervisor.hear
        self.proceeds, self.signum = 0, 0
        self.is_watched = self.is_ending = self.is_clean = self.must_drain = False

    @property
    def command(self):
        return self.by_role.get(self.settings.command_role)

    @property
    def alive(self):
        return [program for program in self.by_role.values() if program.state != "gone"]

    def obey(self, order):
        if act := getattr(self, f"on_{type(order).__name__}", None):
            act(order)

    # What becomes of programs

    def end(self, program, code, only_if=None, **facts):
        if program.state == "gone" or (only_if and program.state != only_if):
            return
        program.state, program.code = "gone", code
        self.say(p.Ended(program.role, code, f"ended with {code}", ours=program.is_ours, **facts))
        if code and program.role == "rank":
            self.attempt.break_world()
        self._report_clean()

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
            self.say(p.Failing(1, "raised", "", echo=False, own=True))
        self.kernel.after(self.rng.choice([0.01, 0.01, 2, 45]), finalize)

    def stumble(self):
        """A program fails behind its wrapper, which tries again."""
        self.say(p.Failing(1, "raised", "", echo=False, own=False))
        self.kernel.after(self.rng.random(), self.say, p.Outlived())

    def feel_break(self, in_silence):
        self._report_waiting()
        if not self.settings.serve and self.command and not in_silence and self.rng.random() < 0.3:
            self.kernel.after(self.rng.random() / 50, self._die_of_peer)

    def kill(self, why):
        for program in self.alive:
            self.world.promises.program_is_ended(self, program, why)
            self.end(program, 137)

    def _die_of_peer(self):
        self.end(self.command, 1, only_if="working", echo=True, timed_out=self.rng.random() < 0.3)

    def _beat(self):
        if self.command.state == "working" and not (self.attempt.is_broken or self.is_ending):
            self.say(p.Progress(True, True, "" if self.settings.serve else p.OUTPUT))
            self.kernel.after(self.settings.stall_timeout * 0.4, self._beat)

    def _report_waiting(self):
        if self.is_watched and (rank := self.by_role.get("rank")) and self.attempt.is_broken:
            ways = {"working": p.IN_MPI, "finalizing": p.AT_BARRIER}
            self.say(p.Waiting(ways.get(rank.state, "")))

    def _report_clean(self):
        if self.is_ending and not self.alive and not self.is_clean:
            self.is_clean = True
            self.say(p.Clean([]))

    def _save(self, code):
        def saved():
            command.has_finished = command.state == "saving"
            self.end(command, code, only_if="saving")

        command = self.command
        command.state = "saving"
        self.kernel.after(self.rng.random() * self.settings.checkpoint_timeout * 0.6, saved)

    # Orders

    def on_Start(self, _):
        self.world.promises.rank_starts()
        each = not self.settings.serve
        for role in ["rank"] if each or self.supervisor.number else ["rank", "task"]:
            self.by_role[role] = Program(role)
        self.kernel.after(self.rng.random() / 5, self.say, p.Ready() if each else p.Dialled())
        if self.command:
            takes = self.world.work_takes * self.rng.choice([1, 1, 1.5])
            self.kernel.after(takes, self.finish, self.command)
            if not each:
                self.say(p.Connected())
            if self.settings.stall_timeout < inf:
                self._beat()

    def on_Proceed(self, _):
        self.proceeds += 1
        self.say(p.Initialized() if self.proceeds == 1 else p.Ready())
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
        if "task" in self.by_role and self.rng.random() < 0.7:
            self.kernel.after(self.rng.random(), self.end, self.command, 1, "working")

    def on_RollCall(self, order):
        self.say(p.Present(order.for_hint))

    def on_Watch(self, order):
        self.is_watched = order.on
        self._report_waiting()

    def on_Freeze(self, _):
        self.say(p.Frozen(self.rng.randrange(3), heard=self.world.habit == "saves"))

    def on_StopAt(self, _):
        can_save = self.command and self.command.state == "working" and not self.attempt.is_broken
        if can_save and self.world.habit == "saves" and not self.signum:
            self.say(p.Heeded())
            self._save(0)

    def on_Deliver(self, order):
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
        self.is_ending, grace = True, self.settings.term_grace
        for program in self.alive:
            program.is_ours = True
            if program.state == "leaving" and order.patience:
                self.say(p.Finishing())
                self.kernel.after(order.patience + grace, self.kill, "our TERM")
            else:
                self.world.promises.program_is_ended(self, program, "our TERM")
                is_deaf = self.world.habit == "is deaf" and program is self.command
                self.kernel.after(grace if is_deaf else 0.01, self.end, program, 143)
        self._report_clean()

    def on_Kill(self, _):
        self.is_ending = True
        for program in self.alive:
            program.is_ours = True
        self.kill("our KILL")
        self._report_clean()
