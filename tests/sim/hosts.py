"""One command on each host: the real rules of each host, and of who belongs to the job."""

from kernel import CLOSED, Connection, Process

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules import host
from rankguard_launcher.rules.run.membership import OWN, Membership
from rankguard_launcher.rules.run.regrouping import at_work


class HostCommand(Process):
    def __init__(self, world, name):
        super().__init__(world.kernel, f"command {name}", name)
        self.world, self.attempt, self.line = world, None, None
        self.rules = host.Host(world.settings, False, name == "host0", self.kernel.now)

    def step(self, now, inbox):
        events = [
            (HERE, host.Disconnected()) if message is CLOSED else (HUB if line else HERE, message)
            for line, message in inbox
        ]
        for party, order in self.rules.step(now, events):
            self.line.send(self, order) if party == HUB else self._do(order)
        if isinstance(done := self.rules.stage, host.Done):
            self.world.promises.host_leaves(self, done)
            self.exit()
        return self.rules.deadline

    def ranks_are_gone(self, code):
        self.post(None, p.RanksExited(code)), self.post(None, host.AllGone())

    def _do(self, order):
        match order:
            case p.Launch(attempt, first=first, count=count):
                self.attempt = attempt
                attempt.start(range(first, first + count))
            case p.Sweep():
                if self.attempt:
                    self.attempt.kill_host(self.host, "our sweep")
                self.kernel.after(self.kernel.rng.random() / 2, self.post, None, p.HostSwept())
            case p.HangUp():
                self.line.close(self)


class HostsHub(Process):
    """The hub's side."""

    def __init__(self, world, hub):
        super().__init__(world.kernel, "hub's door", hub.host)
        self.world, self.hub, self.commands, self.by_caller = world, hub, {}, {}
        self.members = Membership(world.settings, self._arrival("host0"), "id", self.kernel.now)
        self._count = OWN
        self._connect(OWN), self._wake_at(self.kernel.now)
        for _ in range(world.size // world.per_host - 1):
            self.kernel.after(self.kernel.rng.random(), self.come)

    def come(self):
        self._count += 1
        self._call(self._count)

    def _call(self, caller):
        """A call does not cross a partition, so the host calls again once that has healed."""
        cut = self.kernel.cut_until
        if (healed_at := max(cut.get("host0", 0), cut.get(f"host{caller}", 0))) > self.kernel.now:
            self.kernel.at(healed_at, self._call, caller)
        elif self.is_alive:
            command = self._connect(caller)
            command.line.send(command, self._arrival(command.host))

    def _connect(self, caller):
        command = self.commands[f"host{caller}"] = HostCommand(self.world, f"host{caller}")
        command.line = self.by_caller[caller] = Connection(command, self)
        command._wake_at(self.kernel.now)
        return command

    def launch(self, attempt):
        """False if one of its hosts has just left."""
        callers, hosts = {member.name: c for c, member in self.members.taken.items()}, attempt.hosts
        if not hosts or set(hosts) - callers.keys():
            return False
        for name in dict.fromkeys(hosts):
            self.members.taken[callers[name]].is_idle = False
            order = p.Launch(attempt, "", name, hosts.index(name), hosts.count(name), len(hosts))
            self.by_caller[callers[name]].send(self, order)
        self.step(self.kernel.now, [])
        return True

    def tell_all(self, order):
        for caller, member in self.members.taken.items():
            if not (isinstance(order, p.Sweep) and member.is_idle):
                self.by_caller[caller].send(self, order)

    def close(self, verdict):
        """With no verdict the hub has died, and with it the first host's command."""
        self.tell_all(p.JobOver(verdict.code, "")) if verdict else self.commands["host0"].exit()
        self.exit()

    def step(self, now, inbox):
        for line, message in inbox:
            caller = next(number for number, its in self.by_caller.items() if its is line)
            self.members.hear(now, caller)
            if message is CLOSED:
                self._lose(caller)
            elif isinstance(message, p.HostJoined):
                self.members.arrive(now, caller, message)
            elif isinstance(message, p.HostSwept) and caller in self.members.taken:
                self.members.taken[caller].is_idle = True
        for caller, order in self.members.step(now, at_work(self.hub.run)):
            self.hub.hear(order) if caller == HERE else self.by_caller[caller].send(self, order)
            if isinstance(order, p.HangUp):
                self.by_caller[caller].close(self), self._lose(caller)
        return self.members.ping_at

    def _lose(self, caller):
        self.members.vacate(caller)
        if self.hub.attempt:
            self.hub.attempt.lose_host(f"host{caller}")

    def _arrival(self, name):
        return p.HostJoined(p.VERSION, "", name, "job", {}, None, self.world.per_host)
