"""One command on each host: the real seating rules, and a model of the hosts that call."""

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE
from rankguard_launcher.rules.run.muster import at_work
from rankguard_launcher.rules.run.seats import OWN, Seats


class Muster:
    def __init__(self, world, hub):
        self.world, self.hub, self.kernel = world, hub, world.kernel
        self.hosts = {OWN: "host0"}
        self.seats = Seats(world.settings, self._arrival("host0"), "id", self.kernel.now)
        self._step(), self._beat()
        for _ in range(world.size // world.per_host - 1):
            self.kernel.after(self.kernel.rng.random(), self.come)

    def come(self):
        caller = len(self.hosts)
        self.hosts[caller] = f"host{caller}"
        self._call(caller)

    def _call(self, caller):
        """A call does not cross a partition, so the host calls again once that has healed."""
        cut = self.kernel.cut_until
        if (healed_at := max(cut.get("host0", 0), cut.get(f"host{caller}", 0))) > self.kernel.now:
            self.kernel.at(healed_at, self._call, caller)
            return
        self.seats.arrive(self.kernel.now, caller, self._arrival(self.hosts[caller]))
        self._step()

    def die(self, host):
        self.seats.vacate(next(caller for caller, name in self.hosts.items() if name == host))
        self._step()

    def launch(self, hosts):
        """False if one of them has just left."""
        seats = {seat.name: seat for seat in self.seats.taken.values()}
        if not hosts or set(hosts) - seats.keys():
            return False
        for host in hosts:
            seats[host].is_idle = False
        self._step()
        return True

    def sweep(self):
        for caller in self.seats.taken:
            self.kernel.after(self.kernel.rng.random() / 2, self._rest, caller)

    def _rest(self, caller):
        if caller in self.seats.taken and not self._can_hear(caller):
            self.kernel.after(0.5, self._rest, caller)
        elif caller in self.seats.taken:
            self.seats.taken[caller].is_idle = True
            self._step()

    def _arrival(self, host):
        return p.Arrived(p.VERSION, "", host, "job", {}, None, self.world.per_host)

    def _can_hear(self, caller):
        cut = {host for host, until in self.kernel.cut_until.items() if until > self.kernel.now}
        return self.hub.is_alive and (caller == OWN or not cut & {"host0", self.hosts[caller]})

    def _answer(self, caller):
        if self._can_hear(caller):
            self.seats.hear(self.kernel.now, caller)
            self._step()

    def _beat(self):
        if self.hub.is_alive:
            self._step()
            self.kernel.after(self.seats.beat_at - self.kernel.now + 1e-6, self._beat)
        else:
            self.seats.taken.clear()

    def _step(self):
        for caller, order in self.seats.step(self.kernel.now, at_work(self.hub.run)):
            if caller == HERE:
                self.hub.hear(order)
            elif isinstance(order, p.Beat):
                self.kernel.after(0.01, self._answer, caller)
