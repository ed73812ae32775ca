"""One seed's job: its settings, its launcher and scheduler, and when its faults strike."""

import random
from math import inf

import faults
from hosts import HostCommand
from kernel import Kernel
from parties import HostAgent, Hub, Supervisor
from promises import Promises, check

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.state import Form

# A fault strikes at a random time, or just after the hub has come to one of these stages.
MOMENTS = (
    "Joining",
    "Running",
    "Saving",
    "Stopping",
    "Ending",
    "Ending",
    "AwaitingLauncher",
    "Delaying",
)
MOMENTS += ("CheckingHost", "RunningHook", "AwaitingHosts", "Regrouping")
MOMENTS += ("TakingOver", "Parting", "CheckingSaves")
END_OF_TIME = 3000


class Attempt:
    """The launcher, and what it has started."""

    def __init__(self, world, hub):
        self.world, self.hub, self.kernel = world, hub, world.kernel
        self.supervisors, self.agents, self.faults, self.hosts_hub = {}, {}, [], hub.hosts_hub
        self.is_killed = self.launcher_is_gone = False
        self.signalled_at, self.dead = inf, set()
        self.renew()
        hosts = hub.run.hosts
        self.names = [f"host{rank // world.per_host}" for rank in range(world.size)]
        if hosts.has_changed or hub.hosts_hub:
            self.names = [host for host, ranks in hosts.plan for _ in range(ranks)]
        self.hosts, self.size = [name.partition("#")[0] for name in self.names], len(self.names)
        if not hub.hosts_hub:
            self.start(range(self.size))
        elif not hub.hosts_hub.launch(self):
            if self.hosts:
                hub.hear(p.Failed("node-lost", 122, "a host left"))
            self.kernel.after(0, self.lose_launcher, 122)

    def start(self, ranks):
        for rank in ranks:
            if rank == 0 and not self.world.form.in_front:
                self._start(rank)
            else:
                self.kernel.after(self.kernel.rng.random() / 3, self._start, rank)

    def renew(self):
        """If the supervisors stay, this stands for the next attempt too."""
        self.has_succeeded = self.is_broken = False
        self.failed_at, self.busy_at, self.first_kind, self.save_ends = inf, 0, None, -inf
        self.is_judged = False

    def break_world(self, in_silence=False):
        if not self.is_broken:
            self.is_broken = True
            for supervisor in self.supervisors.values():
                supervisor.programs.feel_break(in_silence)

    def kill(self, supervisor, why):
        supervisor.programs.kill(why)
        self.remove(supervisor, 122)

    def kill_host(self, host, why):
        self.dead.add(host)
        for supervisor in self.supervisors.values():
            if supervisor.host == host and supervisor.is_alive:
                self.kill(supervisor, why)
                supervisor.agent.exit()

    def kill_all(self, why):
        """As a launcher does when it is ended. It cannot reach a host that is cut off."""
        self.is_killed = True
        for host in dict.fromkeys(self.hosts):
            if self.kernel.heals_at(host, self.hub.host) <= self.kernel.now:
                self.kill_host(host, why)

    def lose_host(self, host):
        """The hub no longer has its command."""
        if host in self.hosts and not (
            self.hub.run.attempt.roster.all_joined or self.launcher_is_gone
        ):
            self.hub.hear(p.Failed("node-lost", 122, "a host was lost as the attempt began"))
            self.hub.hear(p.LauncherExited("hosts", 122))

    def lose_launcher(self, code):
        if not self.launcher_is_gone and self.hub.attempt is self and self.world.form.in_front:
            self.launcher_is_gone = True
            self.hub.hear(p.LauncherExited("srun", code)), self.hub.hear(stages.LauncherGone())

    def _start(self, rank):
        host = self.hosts[rank]
        if not (self.is_killed or self.launcher_is_gone or host in self.dead):
            if not (host in self.agents and self.agents[host].is_alive):
                self.agents[host] = HostAgent(self, host)
            self.supervisors[rank] = Supervisor(self, rank, self.agents[host])

    def remove(self, supervisor, code):
        supervisor.is_alive, host = False, supervisor.host
        here = [each for each in self.supervisors.values() if each.host == host]
        is_last = len(here) == self.hosts.count(host) or host in self.dead
        command = self.hosts_hub and self.world.commands[host]
        if command and command.attempt is self and is_last and not any(e.is_alive for e in here):
            command.ranks_are_gone(code)
        everyone = self.supervisors.values()
        if len(everyone) == self.size and not any(each.is_alive for each in everyone):
            self.kernel.after(0.01, self.lose_launcher, 0)


class World:
    def __init__(self, seed, story=None):
        self.rng = rng = random.Random(seed)
        self.kernel = Kernel(rng, story)
        self.per_host = rng.choice([1, 1, 2])
        self.size = self.per_host * rng.choice([1, 2, 2, 3 if self.per_host == 1 else 2])
        in_front = rng.random() < 0.6
        host = rng.choice(["login", "host0"]) if in_front else "host0"
        pool = [f"host{n}" for n in range(self.size // self.per_host + rng.randrange(3))]
        front = Form(host, None, "srun", pool=rng.choice([pool, pool, ()]))
        self.form = front if in_front else Form(host, self.size)
        each = rng.random() < 0.6
        nodes = None
        if in_front and each and rng.random() < 0.5:
            self.size = self.per_host * rng.choice(
                [1, 2, 2, 3, 3, 4, 5] if self.per_host == 1 else [2, 3]
            )
            count = self.size // self.per_host
            nodes = rng.choice([[count, count], [1, count], [count, count + 1], [1, count + 1]])
            self.form = Form("host0", None, "hosts", nodes=nodes, hosts_may_return=True)
        self.spares = rng.choice([0, 0, 1, 2]) if nodes and nodes[1] > 1 else 0
        self.settings = Settings(
            serve=not each,
            nnodes=nodes,
            last_call=1.5,
            probe_retries=2,
            stop_timeout=rng.choice([8, 60]),
            shutdown_grace=4,
            term_grace=rng.choice([0.5, 3]),
            checkpoint_timeout=rng.choice([6, 20]),
            startup_timeout=10,
            peer_timeout=rng.choice([16, 40]),
            stall_timeout=rng.choice([inf, inf, 8]),
            max_restarts=rng.choice([0, 1, 2]) * (in_front or each),
            checkpoint_dir=rng.choice([None, None, "saves"]),
            may_shorten_peer_timeout=rng.random() < 0.3,
            ok_after_notice=rng.choice([None, [[3, 3]]]),
            restart_delay=rng.choice([0, 0, 2]),
            max_failed_starts=rng.choice([0, 0, 2]),
            min_nodes=rng.choice([0, 0, 1]),
            warm=rng.random() < 0.4,
            on_restart=rng.choice([None, "hook"]),
            requeue=rng.choice([0, 0, 1]),
            exit_margin=rng.choice([inf] * 7 + [5]),
        )
        if not self.settings.restart_delay:  # which doubles, and would outgrow any window
            self.settings.restart_window = rng.choice([inf, inf, 200])
        self.habit = rng.choice(["saves", "saves", "dies", "is deaf"])
        self.leftover = rng.choice([None] * 6 + ["idles", "works", "filters"])
        self.work_takes, self.time_left = rng.choice([0.1, 2, 2, 5]), 5 + rng.random() * 4
        self.tracker_takes = rng.choice([0, 0, 0.5])
        self.attempts, self.waiting, self.was_requeued = [], [], False
        self.kernel.tell("the job", self.form, f"{self.size} ranks; on TERM each {self.habit}")
        self.kernel.tell("the job", vars(self.settings))
        menu = faults.MENU + faults.OF_HOSTS * 3 * bool(nodes)
        # Such a job first waits for a call from its absent host, which takes all its time to start.
        starts_late = bool(nodes) and nodes[1] - self.size // self.per_host >= nodes[0]
        starts_at = self.tracker_takes + self.settings.startup_timeout * starts_late
        for number, fault in enumerate(rng.choices(menu, k=rng.choice([1, 2, 2, 3, 4, 5]))):
            if number == 0 or rng.random() < 0.4:
                moment = starts_at + rng.random() * (self.work_takes + 0.4)
                self.kernel.after(moment, self._strike, fault)
            else:
                self.waiting.append((rng.choice(MOMENTS), fault))
        self._begin_run()

    def play(self):
        """Returns how it ended."""
        check(self.kernel.run(END_OF_TIME), "the job never ended")
        return self.promises.all_is_over()

    def launch(self, hub, in_place):
        self.promises.attempt_begins(hub)
        hub.attempt.renew() if in_place else self.attempts.append(Attempt(self, hub))
        attempt = hub.attempt if in_place else self.attempts[-1]
        check(not {*hub.run.excluded} & {*attempt.names}, "an excluded host was used")
        return attempt

    def add_host(self, is_spare=False):
        HostCommand(self, f"host{len(self.commands)}", is_spare).call_until_joined()

    def hub_has_stepped(self, hub):
        run = hub.run
        stage = type(run.attempt.stage if isinstance(run.stage, stages.Attempting) else run.stage)
        for pair in [pair for pair in self.waiting if pair[0] == stage.__name__]:
            self.waiting.remove(pair)
            self.kernel.after(self.rng.random() ** 3, self._strike, pair[1])
        if stage is stages.Done:
            hub.exit()
        if hub.hosts_hub and hub.hosts_hub.is_alive:
            hub.hosts_hub.update() if hub.is_alive else hub.hosts_hub.close(run.attempt.verdict())

    def requeue(self):
        if not self.was_requeued:
            self.was_requeued = True
            self.kernel.after(END_OF_TIME / 3, self._run_again)

    def _run_again(self):
        self.promises.all_is_over()
        self.kernel.tell("the scheduler", "runs the job again")
        self.kernel.cut_until.clear(), self.kernel.splits.clear()
        self._begin_run()

    def _begin_run(self):
        self.struck, self.promises = [], Promises(self)
        self.hubs, self.commands, self.ill_hosts = [], {}, set()
        if self.form.nodes:
            HostCommand(self, "host0").lead()
            for is_spare in [False] * (self.size // self.per_host - 1) + [True] * self.spares:
                self.kernel.after(self.rng.random(), self.add_host, is_spare)
        else:
            self.hubs.append(Hub(self, self.form))
            self.hub = self.hubs[0]
        self.kernel.after(self.tracker_takes, self.hub.hear, stages.Prepared())

    def _strike(self, fault):
        attempt, now = self.hub.attempt, self.kernel.now
        is_aimless = fault in (faults.split, faults.host_dies, faults.host_is_preempted)
        ranks = [each for each in attempt.supervisors.values() if each.is_alive] if attempt else []
        if not (is_aimless or (self.hub.is_alive and (ranks or fault in faults.NEED_NO_RANK))):
            return
        victim = self.rng.choice(ranks) if ranks else None
        self.promises.fault_strikes(fault)
        self.kernel.tell("FAULT", fault.__name__, f"({victim})")
        if fault(self, victim) is False:
            self.kernel.tell("FAULT", "has nothing to strike")
            return
        self.struck.append(fault)
        if attempt:
            attempt.faults.append(fault)
            if fault in faults.SIGNALS:
                attempt.signalled_at = min(attempt.signalled_at, now)
            elif fault not in (*faults.HARMLESS, faults.host_comes):
                attempt.failed_at = min(attempt.failed_at, now)
