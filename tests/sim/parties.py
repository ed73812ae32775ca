"""The second driver: the real rules of the hub, the agents and the supervisors, on fake lines."""

from kernel import CLOSED, Line, Process
from promises import check

from programs import Programs
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules.agent import Agent
from rankguard_launcher.rules.rank import stages as rank_stages
from rankguard_launcher.rules.rank.rank import Rank
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.run import Run


class Hub(Process):
    def __init__(self, world, form):
        super().__init__(world.kernel, "hub", form.machine)
        self.world, self.run = world, Run(world.settings, form, world.kernel.now)
        self.by_rank, self.agents = {}, set()
        self.attempt = self.exit_order = None
        self.kernel.after(world.tracker_takes, self.hear, stages.Prepared())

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
            elif line := self.by_rank.get(rank):
                self._send(line, rank, order)
                if isinstance(order, p.HangUp):
                    del self.by_rank[rank]
                    if line not in self.by_rank.values():
                        line.close(self)
        self.world.hub_has_stepped(self.run)
        return self.run.deadline

    def _send(self, line, rank, order):
        line.send(self, (rank, order) if line in self.agents else order)

    def _unpack(self, line, message):
        if message is CLOSED:
            ranks = [rank for rank, its in self.by_rank.items() if its is line]
            message = p.Lost("it died", alone=line in self.agents)
        elif isinstance(message, tuple):
            self.agents.add(line)
            message, ranks = message
        else:
            ranks = [line.ends[self].number]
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

    def _do(self, order):
        after = self.kernel.after
        match order:
            case stages.BeginAttempt(ranks_stay):
                self.exit_order = None
                self.attempt = self.world.launch(self, ranks_stay)
            case stages.Vet(host):
                is_cut_off = self.kernel.cut_until.get(host, 0) > self.kernel.now
                is_ill = is_cut_off or self.kernel.rng.random() < 0.2
                after(0.1, self.hear, stages.Vetted("ill" * is_ill))
            case stages.Announce():
                after(0.3, self.hear, stages.Announced())
            case p.Diagnose(purpose):
                after(0.05, self.hear, p.Diagnosed(None, "", "", purpose=purpose))
            case stages.AskTimeLeft():
                after(0.05, self.hear, stages.TimeLeft(self.world.time_left))
            case stages.Sweep():
                for line in dict.fromkeys(self.by_rank.values()):
                    line.close(self)
                self.by_rank.clear()
                if not self.attempt.launcher_is_gone:
                    self.attempt.kill_all("our sweep")
                after(0.02, self.hear, stages.Swept([]))
                if self.world.muster:
                    self.world.muster.sweep()
            case stages.Record():
                after(self.world.tracker_takes, self.hear, stages.Recorded())
            case stages.Requeue():
                self.world.requeue()
                after(0.1, self.hear, stages.RequeueSettled())


class HostAgent(Process):
    def __init__(self, attempt, host):
        super().__init__(attempt.kernel, f"agent {host}", host)
        self.attempt, self.rules, self.by_rank = attempt, Agent(), {}
        self.uplink, self.callers = Line(self, attempt.hub), 0
        if not attempt.hub.is_alive:
            self.uplink.close(attempt.hub)

    def step(self, now, inbox):
        hub_is_gone = False
        for line, message in inbox:
            if line is not self.uplink:
                self._hear(now, line, message)
            elif message is CLOSED:
                hub_is_gone = True
            elif not isinstance(message, tuple):
                for each in self.by_rank.values():
                    each.send(self, message)
            elif message[0] in self.by_rank:
                self.by_rank[message[0]].send(self, message[1])
        if self.rules.deadline <= now or not self.callers:
            for said in self.rules.take():
                self.uplink.send(self, said)
        if hub_is_gone or not self.callers:
            for line in self.lines:
                line is self.uplink or line.send(self, p.HangUp())
            self.exit()
        return self.rules.deadline

    def _hear(self, now, line, message):
        rank = line.ends[self].number
        self.by_rank[rank] = line
        if message is CLOSED:
            del self.by_rank[rank]
            self.callers, message = self.callers - 1, p.Lost("it died")
        self.rules.hear(now, rank, message, len(self.by_rank))


class Supervisor(Process):
    def __init__(self, attempt, number, host):
        super().__init__(attempt.kernel, f"rank {number}", host)
        self.attempt, self.number = attempt, number
        hub = attempt.hub
        has_hub = number == 0 and not hub.run.form.in_front
        if has_hub:
            self.twin, hub.twin = hub, self
        self.rules, self.programs = Rank(has_hub, self.kernel.now), Programs(self)
        peer = attempt.agent_of(host) or hub
        self.line = Line(self, peer)
        self.loss = (HUB, p.HangUp()) if peer is hub else (HERE, rank_stages.AgentDied())
        if not peer.is_alive:
            self.line.close(peer)
        self.line.send(self, p.Joined(number, attempt.size, host, host))
        self._wake_at(self.kernel.now)

    def hear(self, event):
        self.post(None, event)

    def step(self, now, inbox):
        events = [
            self.loss if message is CLOSED else (HUB if line else HERE, message)
            for line, message in inbox
        ]
        orders = self.rules.step(now, events)
        promises = self.attempt.world.promises
        if self.kernel.story is not None:  # the hub tells of what passes between the two
            promises.tell(self, *([m for m in some if m[0] == HERE] for some in (events, orders)))
        for party, order in orders:
            if party == HUB:
                self.line.send(self, order)
            elif isinstance(order, p.HangUp):
                self.line.close(self)
            elif isinstance(order, p.Again):
                check(not self.programs.alive, "a supervisor stayed, and so did its process")
                self.programs.say, self.programs = lambda _: None, Programs(self)
            else:
                self.programs.obey(order)
        if isinstance(self.rules.stage, rank_stages.Done):
            promises.supervisor_leaves(self)
            self.attempt.remove(self)
        return self.rules.deadline
