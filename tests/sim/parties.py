"""The second driver: the real rules of the hub and the agents, on fake lines."""

from math import inf

from kernel import CLOSED, Connection, Process
from promises import check

from programs import Programs
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules.agent import Reports
from rankguard_launcher.rules.rank import moves
from rankguard_launcher.rules.rank import stages as rank_stages
from rankguard_launcher.rules.rank.rank import Rank
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.run import Run


class Hub(Process):
    def __init__(self, world, form):
        super().__init__(world.kernel, "hub", form.machine)
        self.world, self.run = world, Run(world.settings, form, world.kernel.now)
        self.by_rank = {}
        self.attempt = self.exit_order = None
        self.hosts_hub, self.verdict = None, None
        self.is_told_to_stop = self.is_stopped_by_user = self.is_recorded = False

    def hear(self, event):
        self.post(None, event)

    def step(self, now, inbox):
        events = []
        for line, message in inbox:
            events += self._unpack(line, message) if line else [(HUB, message)]
        events, orders = self.run.step(now, events)
        self.world.promises.hub_steps(self, events, orders)
        for rank, order in orders:
            if rank == HERE or isinstance(order, (p.Say, p.Diagnose)):
                self._do(order)
            elif rank == HUB:
                self.exit_order = order if isinstance(order, p.Exit) else self.exit_order
                for line in dict.fromkeys(self.by_rank.values()):
                    line.send(self, order)
                if self.hosts_hub and isinstance(order, (p.FreezeStep, p.VerdictSoFar)):
                    self.hosts_hub.tell_all(order)
            elif line := self.by_rank.get(rank):
                self._send(line, rank, order)
                if isinstance(order, p.HangUp):
                    del self.by_rank[rank]
                    if line not in self.by_rank.values():
                        line.close(self)
        self.world.hub_has_stepped(self)
        return self.run.deadline

    def _send(self, line, rank, order):
        line.send(self, (rank, order))

    def _unpack(self, line, message):
        if message is CLOSED:
            ranks = [rank for rank, its in self.by_rank.items() if its is line]
            message = p.Lost("its agent died", alone=not self.exit_order)
        else:
            message, ranks = message
        if isinstance(message, p.Joined):
            return self._greet(line, message)
        ranks = [rank for rank in ranks if self.by_rank.get(rank) is line]
        if isinstance(message, p.Lost) and not message.reachable:
            for rank in ranks:
                del self.by_rank[rank]
        return [(rank, message) for rank in ranks]

    def _greet(self, line, member):
        if self.exit_order or line.ends[self].attempt is not self.attempt:
            self._send(line, member.rank, self.exit_order or p.HangUp())
            return []
        self.by_rank[member.rank] = line
        job = {"settings": vars(self.run.settings), "in_front": self.run.form.in_front}
        self._send(line, member.rank, p.Welcome(job | {"host": self.host}))
        return [(member.rank, member)]

    def _diagnose(self, attempt, purpose):
        if attempt is self.run.attempt:
            self.hear(p.Diagnosed(None, "", "", purpose=purpose))

    def _do(self, order):
        after = self.kernel.after
        match order:
            case stages.BeginAttempt(in_place):
                self.exit_order = None
                self.attempt = self.world.launch(self, in_place)
            case stages.CheckHost(host):
                is_cut_off = self.kernel.cut_until.get(host, 0) > self.kernel.now
                is_ill = is_cut_off or self.kernel.rng.random() < 0.2
                if is_ill:
                    self.world.ill_hosts.add(host)
                after(0.1, self.hear, stages.HostChecked("ill" * is_ill))
            case stages.CheckSaves():
                has_saved = self.kernel.rng.choice([None, False, True])
                after(0.1, self.hear, stages.SavesChecked(has_saved))
            case stages.DismissHosts(names):
                self.hosts_hub.members.dismiss(names)
            case stages.StepDown():
                self.hosts_hub.step_down(order)
            case stages.RunHook():
                after(0.3, self.hear, stages.HookDone())
            case p.Diagnose(purpose):
                after(0.05, self._diagnose, self.run.attempt, purpose)
            case stages.AskTimeLeft():
                after(0.05, self.hear, stages.TimeLeft(self.world.time_left))
            case stages.Sweep():
                for line in dict.fromkeys(self.by_rank.values()):
                    line.close(self)
                self.by_rank.clear()
                if self.hosts_hub:
                    self.hosts_hub.tell_all(order)
                elif not self.attempt.launcher_is_gone:
                    self.attempt.kill_all("our sweep")
                after(0.02, self.hear, stages.Swept([]))
            case stages.Record():
                after(self.world.tracker_takes, self.hear, stages.Recorded())
            case stages.Requeue():
                self.world.requeue()
                after(0.1, self.hear, stages.RequeueSettled())


class HostAgent(Process):
    def __init__(self, attempt, host):
        super().__init__(attempt.kernel, f"agent {host}", host)
        self.attempt, self.reports, self.supervisors = attempt, Reports(), {}
        hub = attempt.hub
        self.has_hub = host == hub.host and not hub.run.form.in_front
        if self.has_hub:
            self.twins, hub.twins = [hub], [self]
        self.line = Connection(self, hub)
        if not hub.is_alive:
            self.line.close(hub)
        self.has_lost_hub = False

    @property
    def now(self):
        return self.kernel.now - self.lag

    def report(self, rank, event):
        self.reports.hear(self.now, rank, event, len(self.supervisors))

    def step(self, now, inbox):
        events = {rank: [] for rank in self.supervisors}
        for sender, message in inbox:
            self.has_lost_hub |= message is CLOSED
            if sender is not self.line:
                events[sender.number].append((HERE, message))
            elif isinstance(message, tuple):
                events.get(message[0], []).append((HUB, message[1]))
            else:
                for own in events.values():
                    own.append((HUB, p.HangUp() if message is CLOSED else message))
        everyone = [one for one in self.supervisors.values() if one.is_alive]
        deadline = min((one.step(now, events[one.number]) for one in everyone), default=inf)
        is_over = all(isinstance(one.rules.stage, rank_stages.Done) for one in everyone)
        if self.reports.deadline <= now or is_over:
            for said in self.reports.take():
                self.line.send(self, said)
        if all(one.has_hung_up for one in everyone):
            self.line.close(self)
        if is_over:
            for supervisor in everyone:
                self.attempt.world.promises.supervisor_leaves(supervisor)
                self.attempt.remove(supervisor, supervisor.rules.stage.end.code)
            self.exit()
        return min(deadline, self.reports.deadline)

    def die(self):
        """Each thin parent then does what the rules had settled beforehand."""
        self.exit()
        for supervisor in self.supervisors.values():
            if supervisor.is_alive:
                plan = moves.if_agent_dies(supervisor.rules) if supervisor.rules.job else None
                until = max(plan.saves_until, self.now + plan.grace) if plan else -inf
                supervisor.take_over(until + self.lag)
        for twin in self.twins:
            twin.exit()


class Supervisor:
    def __init__(self, attempt, number, agent):
        self.attempt, self.kernel, self.number = attempt, attempt.kernel, number
        self.agent, self.host, self.is_alive, self.has_hung_up = agent, agent.host, True, False
        self.rules, self.programs = Rank(agent.has_hub, agent.now, number), Programs(self)
        agent.supervisors[number] = self
        member = p.Joined(number, attempt.size, self.host, self.host, node=attempt.names[number])
        agent.report(number, member)
        if agent.has_lost_hub:
            agent.post(agent.line, (number, p.HangUp()))
        agent._wake_at(self.kernel.now)

    def __str__(self):
        return f"rank {self.number}"

    def hear(self, event):
        self.agent.post(self, event)

    def step(self, now, events):
        self.programs.run_timers(now)
        if events or self.rules.deadline <= now:
            orders = self.rules.step(now, events)
            if self.kernel.story is not None:  # the hub tells of what passes between the two
                own = ([m for m in some if m[0] == HERE] for some in (events, orders))
                self.attempt.world.promises.tell(self, *own)
            for party, order in orders:
                self.agent.report(self.number, order) if party == HUB else self._do(order)
        return min(self.rules.deadline, self.programs.deadline)

    def take_over(self, saves_until):
        command = self.programs.command
        if self.is_alive and command and command.state != "gone" and self.kernel.now < saves_until:
            self.kernel.after(0.25, self.take_over, saves_until)
        elif self.is_alive:
            self.attempt.kill(self, "its thin parent")

    def _do(self, order):
        if isinstance(order, p.HangUp):
            self.has_hung_up = True
            self.agent.report(self.number, p.Lost("it has hung up", alone=True))
        elif isinstance(order, p.RestartInPlace):
            check(not self.programs.alive, "a rank restarted in place beside its old process")
            check(self.programs.gone_at <= self.kernel.now, "its GPU was not free")
            self.programs.say, self.programs = lambda _: None, Programs(self)
        else:
            self.programs.obey(order)
