"""What can befall a job. Each fault gets the world and a supervisor, and is False if it cannot."""

import signal
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.run import stages

BRIEFLY = 1.0


def _working(world, victim):
    programs = [each for each in victim.programs.alive if each.state == "working"]
    return world.rng.choice(programs) if programs and not victim.programs.is_ending else None


def _task_that_waits(world, victim):
    """Rank 0's supervisor, if its task could have a batch on the victim."""
    first = victim.attempt.supervisors.get(0)
    is_ready = world.settings.serve and victim.programs.proceeds == 2 and _working(world, victim)
    return is_ready and first.programs.command.state == "working" and first


def _to_rankguard(world, victim, event):
    in_front = world.form.in_front and world.rng.random() < 0.7
    (world.hub if in_front or not victim else victim).hear(event)


def _any_process(world, victim):
    return world.rng.choice([victim.agent, victim.agent, world.hub])


def _cut(world, host, seconds):
    cut = world.kernel.cut_until
    cut[host] = max(cut.get(host, 0), world.kernel.now + seconds)


# A healthy job survives these.


def brief_freeze(world, victim):
    _any_process(world, victim).freeze(world.rng.random() * BRIEFLY)


def brief_cut(world, victim):
    _cut(world, victim.host, world.rng.random() * BRIEFLY)


def stumble(world, victim):
    return bool(not world.settings.serve and _working(world, victim)) and victim.programs.stumble()


def handled_batch(world, victim):
    if not (first := _task_that_waits(world, victim)):
        return False
    batch = f"2.{len(world.struck)}"
    first.hear(p.BatchSeen(batch)), first.hear(p.BatchDrained(batch))
    return victim.hear(p.BatchFailed(batch, "Error", True))


def interrupt(world, victim):
    """Of a client's batch, from which the victim does not come back at once."""
    if not (first := _task_that_waits(world, victim)):
        return False
    return first.hear(p.Interrupt(2, 1)), victim.hear(p.InterruptIgnored(2, 1))


def handled_item(world, victim):
    """Of map's, or an executor's call: the task reports it."""
    if not (first := _task_that_waits(world, victim)):
        return False
    name = f"2.-{len(world.struck) + 1}"
    first.hear(p.BatchFailed(name, "Error", False, victim.number))
    return first.hear(p.BatchDrained(name)), first.hear(p.BatchSeen(name))


def idle_gpu_fails(_, victim):
    victim.hear(p.HardwareEvent("GPU 7", "fell off the bus", "fault"))


def flaky_probe(_, victim):
    return bool(victim.programs.by_role) and victim.programs.probe(1, 0, None, 0)


def notice(world, victim):
    _to_rankguard(world, victim, p.Noticed("USR1 was received", signal.SIGUSR1))


# The job's own.


def death(world, victim):
    program = _working(world, victim)
    return bool(program) and victim.programs.end(program, world.rng.choice([1, 7, 137]))


def slow_death(world, victim):
    """The kernel takes this long to free a process of the victim's, once it is ended."""
    if _working(world, victim):
        victim.programs.death_takes = world.rng.choice([3, 30, inf])
    return death(world, victim)


def gpu_fault(world, victim):
    if _working(world, victim):
        victim.hear(p.HardwareEvent("GPU 0", "fell off the bus", "fault"))
    return death(world, victim)


def exception(world, victim):
    command = victim.programs.command
    is_working = bool(command) and command is _working(world, victim)
    return is_working and victim.programs.raise_in(command)


def hang(world, victim):
    can_be_seen = world.settings.stall_timeout < inf and victim.programs.command is not None
    return can_be_seen and victim.attempt.break_world(in_silence=True)


def failed_batch(world, victim):
    if not _task_that_waits(world, victim):
        return False
    victim.attempt.break_world(in_silence=True)
    return victim.hear(p.BatchFailed("1.1", "Error", True))


def failed_probe(_, victim):
    return bool(victim.programs.by_role) and victim.programs.probe(1, 1)


def renew(world, _):
    """A client calls restart()."""
    return world.form.in_front and world.settings.serve and world.hub.hear(stages.RestartCalled())


# Against us.


def kill_guard(world, victim):
    """Or a rank's thin parent."""
    _to_rankguard(world, victim, p.Lost("rankguard itself was killed", reachable=True))


def kill_agent(_, victim):
    return victim.agent.is_alive and victim.agent.die()


def kill_hub(world, victim):
    """In front, its guard gives the ranks time to end by themselves."""
    hub, settings = world.hub, world.settings
    if not world.form.in_front:
        return hub.twins[0].die()
    hub.exit()
    patience = settings.checkpoint_timeout if hub.run.attempt.stop.signum else settings.term_grace
    if hub.hosts_hub:
        hub.hosts_hub.close(None)
        return world.kernel.after(patience, victim.attempt.kill_host, hub.host, "the hub's guard")
    return world.kernel.after(patience, victim.attempt.kill_all, "the hub's guard")


def kill_launcher(world, victim):
    if world.commands:
        return False
    if world.form.in_front and world.rng.random() < 0.5:
        victim.attempt.kill_all("a fault")
    return world.form.in_front and victim.attempt.lose_launcher(137)


def long_freeze(world, victim):
    _any_process(world, victim).freeze(world.settings.peer_timeout * world.rng.uniform(0.3, 2))


def long_cut(world, victim):
    seconds = world.settings.peer_timeout * world.rng.random() * 2
    _cut(world, victim.host, world.rng.choice([inf, seconds]))


# With one command on each host.


def host_comes(world, _):
    world.add_host(is_spare=world.rng.random() < 0.2)


def host_dies(world, _):
    """Half of the time it is a power cut, of which nobody hears."""
    command = world.rng.choice([world.commands[world.hub.host], *world.commands.values()])
    if world.rng.random() < 0.5:
        _cut(world, command.host, inf)
    if command.attempt:
        command.attempt.kill_host(command.host, "a fault")
    for part in (command, *command.twins):
        part.exit()


def host_is_preempted(world, _):
    world.rng.choice(list(world.commands.values())).get(p.Signalled(signal.SIGTERM))


def split(world, _):
    """Into two sides, whichever they are."""
    side = {host for host in world.commands if world.rng.random() < 0.5}
    seconds = world.rng.choice([inf, world.settings.peer_timeout * world.rng.random() * 3])
    world.kernel.splits.append((side, world.kernel.now + seconds))


# Signals.


def term(world, victim):
    _to_rankguard(world, victim, p.Signalled(signal.SIGTERM))


def term_to_all(world, victim):
    for command in world.commands.values():
        world.kernel.after(world.rng.random() / 20, command.get, p.Signalled(signal.SIGTERM))
    for process in () if world.commands else (world.hub, *victim.attempt.supervisors.values()):
        world.kernel.after(world.rng.random() / 20, process.hear, p.Signalled(signal.SIGTERM))


def stop_command(world, _):
    world.hub.hear(stages.StopCommand()), world.hub.hear(p.Signalled(signal.SIGTERM))


def two_interrupts(world, _):
    world.hub.hear(p.Signalled(signal.SIGINT))
    world.kernel.after(world.rng.random(), world.hub.hear, p.Signalled(signal.SIGINT, again=True))


HARMLESS = (brief_freeze, brief_cut, stumble, handled_batch, handled_item, interrupt, notice)
HARMLESS += (flaky_probe, idle_gpu_fails)
OF_PROGRAMS = (death, exception, hang, failed_batch, failed_probe, renew, slow_death, gpu_fault)
AGAINST_US = (kill_guard, kill_agent, kill_agent, kill_hub, kill_launcher)
LONG = (long_freeze, long_cut, split, host_dies)
SIGNALS = (host_is_preempted, term, term_to_all, stop_command, two_interrupts)
OF_HOSTS = (host_comes, host_dies, host_is_preempted, split, split)
NEED_NO_RANK = (host_comes, term, notice, stop_command, two_interrupts)
MENU = (*HARMLESS, *OF_PROGRAMS, death, exception, *AGAINST_US, *LONG, long_cut, *SIGNALS, term)
MENU = tuple(fault for fault in MENU if fault not in OF_HOSTS)
