"""One command on each host: the real rules of each host, of who belongs to the job, and of who
becomes its hub.
"""

from math import inf

from kernel import CLOSED, Connection, Process
from parties import Hub

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules import election, host
from rankguard_launcher.rules.run import stages, succession
from rankguard_launcher.rules.run.membership import OWN, Membership
from rankguard_launcher.rules.run.regrouping import at_work
from rankguard_launcher.rules.run.voters import Voters


class HostCommand(Process):
    """Its name is also its id and its address."""

    def __init__(self, world, name, is_spare=False):
        super().__init__(world.kernel, f"command {name}", name)
        self.world, self.attempt, self.line = world, None, None
        self.rules = host.Host(world.settings, self.kernel.now)
        self.hosts_hub = self.election = self.lost = None
        self.has_had_term = False  # while it had no hub
        arrival = p.HostJoined(p.VERSION, "", name, "job", {}, None, world.per_host)
        self.arrival = arrival.replace(is_spare=is_spare, id=name, address=name)
        world.commands[name] = self

    @property
    def now(self):
        return self.kernel.now - self.lag

    def step(self, now, inbox):
        events = [
            (HERE, host.Disconnected()) if message is CLOSED else (HUB if line else HERE, message)
            for line, message in inbox
            if line in (None, self.line)
        ]
        if not self.line:
            self.has_had_term |= any(isinstance(event, p.Signalled) for _, event in events)
            return inf
        for party, order in self.rules.step(now, events):
            self.line.send(self, order) if party == HUB else self._do(order)
        if isinstance(done := self.rules.stage, host.Done):
            self.world.promises.host_has_swept(self)
            self.line = self.hosts_hub = None
            self._look_for_hub(done) if done.has_lost_hub and self.rules.state else self._leave(
                done
            )
            return inf
        return self.rules.deadline

    def get(self, event):
        """A signal, or the death of its guard."""
        is_hub = self.hosts_hub and self.hosts_hub.is_alive
        self.hosts_hub.hub.hear(event) if is_hub else self.post(None, event)

    def ranks_are_gone(self, code):
        self.post(None, p.RanksExited(code)), self.post(None, host.AllGone())

    def lead(self, won=None):
        self.rules.connect(self.now, has_hub=True)
        self.hosts_hub, self.election = HostsHub(self, won), None
        self.twins = [self.hosts_hub, self.hosts_hub.hub]
        self.hosts_hub.hub.twins = [self, self.hosts_hub]
        self._wake_at(self.kernel.now)

    def join(self, other):
        """False if there is no hub there, or no way to it."""
        if not (self._reaches(other) and other.hosts_hub and other.hosts_hub.is_alive):
            return False
        self.rules.connect(self.now)
        self.line, self.election = other.hosts_hub.accept(self), None
        self.line.send(self, self.arrival)
        self._wake_at(self.kernel.now)
        return True

    def call_until_joined(self, tries=30):
        """As at the endpoint, which leads to whichever host has the hub."""
        if self.is_alive and not self.join(self.world.commands[self.world.hub.host]):
            self.kernel.after(0.5, self.call_until_joined, tries - 1) if tries else self.exit()

    def _do(self, order):
        match order:
            case p.Launch(attempt, first=first, count=count):
                self.attempt = attempt
                attempt.start(range(first, first + count))
            case host.SignalRanks(signum) if self.attempt and signum == 15:
                for one in self.attempt.supervisors.values():
                    if one.host == self.host:
                        one.hear(p.Signalled(signum))
            case p.Sweep():
                if self.attempt:
                    self.attempt.kill_host(self.host, "our sweep")
                    if self.rules.ranks_run:
                        self.ranks_are_gone(122)
                self.kernel.after(self.kernel.rng.random() / 2, self.post, None, p.HostSwept())
            case p.HangUp():
                self.line.close(self)

    def _leave(self, done):
        self.world.promises.host_leaves(self, done)
        self.exit()

    def _reaches(self, other):
        return (
            self.kernel.heals_at(self.host, other.host) <= self.kernel.now and not other.is_frozen
        )

    def _look_for_hub(self, lost):
        rules, self.lost = self.rules, lost
        self.election = election.Election(
            rules.settings, rules.state, self.host, rules.is_hub_gone, self.now
        )
        self.election.is_leaving |= bool(rules.signum or rules.is_orphaned)
        self._ask(self.election)

    def _ask(self, own):
        takes = 0.01
        own.is_leaving |= self.has_had_term
        for voter in own.others if self.is_alive else ():
            other = self.world.commands[voter]
            if not self._reaches(other):
                takes = election.CALL_WAIT
            elif not other.is_alive:
                own.note_refusal(voter)
            elif other.election:
                other.election.hear(other.now, own.standing)
                own.hear(self.now, other.election.standing)
            else:
                own.hear(self.now, other.rules.standing(voter, voter))
        self.kernel.after(0.01 if own.knows_hub else takes, self._decide, own)

    def _decide(self, own):
        if self.has_had_term and not own.is_leaving:
            self._ask(own)
            return
        outcome = own.outcome(self.now) if self.is_alive else election.GiveUp(False)
        if outcome:
            self.kernel.tell(self, outcome)
        match outcome:
            case election.Lead():
                self.lead(own)
            case election.GiveUp(must_record):
                self.world.promises.is_recorded_by_a_host |= must_record
                self._leave(self.lost)
            case election.Join(address) if self.join(self.world.commands[address]):
                pass
            case _:
                self.kernel.after(election.PAUSE, self._ask, own)


class HostsHub(Process):
    """The hub's side."""

    def __init__(self, command, won):
        world = self.world = command.world
        super().__init__(world.kernel, "hub's members", command.host)
        self.hub = hub = Hub(world, world.form.replace(machine=self.host, host=self.host))
        self.command, self.by_caller, hub.hosts_hub, world.hub = command, [], self, hub
        world.hubs.append(hub)
        voters = won and Voters(self.host, won.state, won.gone)
        self.members = Membership(world.settings, command.arrival, "id", self.kernel.now, voters)
        command.line = self.accept(command)
        command.line.send(self, p.HostAdmitted(vars(world.settings), "id", self.host))
        if won:
            old, had_ranks = won.state.version[1], bool(won.gone & {*won.state.at_work})
            hub.hear(
                stages.TookOver(won.state.run, self.kernel.now, old, old in won.gone, had_ranks)
            )
        self._wake_at(self.kernel.now)

    def accept(self, command):
        self.by_caller.append(Connection(command, self))
        return self.by_caller[-1]

    def launch(self, attempt):
        """False if one of its hosts has just left."""
        callers, names = {member.name: c for c, member in self.members.taken.items()}, attempt.names
        if not names or set(names) - callers.keys():
            return False
        self.members.launch([callers[name] for name in names])
        self.update()
        for name in dict.fromkeys(names):
            order = p.Launch(attempt, "", name, names.index(name), names.count(name), len(names))
            self.by_caller[callers[name]].send(self, order)
        return True

    def tell_all(self, order):
        for caller, member in self.members.taken.items():
            if not (isinstance(order, p.Sweep) and member.is_idle):
                self.by_caller[caller].send(self, order)

    def step_down(self, order):
        self.update()
        for caller, line in enumerate(self.by_caller):
            if order.code is None:
                line.send(self, p.HangUp())
            elif caller == OWN:
                line.send(self, p.JobOver(order.code, order.why))
        self.exit()

    def close(self, verdict):
        """With no verdict the hub has died, and with it its host's command."""
        self.tell_all(p.JobOver(verdict.code, "")) if verdict else self.command.exit()
        self.exit()

    def update(self):
        if self.is_alive:
            self._wake_at(self.step(self.kernel.now - self.lag, []) + self.lag)

    def step(self, now, inbox):
        for line, message in inbox:
            caller = self.by_caller.index(line)
            if message is CLOSED:
                self._lose(now, caller)
            elif isinstance(message, p.HostJoined):
                self.members.arrive(now, caller, message)
            else:
                self.members.hear(now, caller, message)
        run = self.hub.run
        for caller, order in self.members.step(now, at_work(run), succession.carried_over(run)):
            self.hub.hear(order) if caller == HERE else self.by_caller[caller].send(self, order)
            if isinstance(order, p.HangUp):
                self.by_caller[caller].close(self), self._lose(now, caller)
        return self.members.ping_at

    def _lose(self, now, caller):
        self.members.lose(now, caller)
        if self.hub.attempt:
            self.hub.attempt.lose_host(self.by_caller[caller].ends[self].host)
