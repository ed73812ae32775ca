"""From a command line to a form of job: in front of a launcher, inside one, or on each host."""

import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from rankguard._wire import net
from rankguard_launcher.commands import flags
from rankguard_launcher.commands.options import Reading
from rankguard_launcher.drivers import plugins
from rankguard_launcher.model import codes
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import launchline, mpi, placement
from rankguard_launcher.system import guard, python
from rankguard_launcher.system.runtime import Main


def start(reading: Reading, count: int | None, command: list[str]) -> NoReturn:
    """Whatever can be refused is refused here, before a process starts."""
    settings, place = reading.settings, placement.detect(os.environ)
    if settings.hold:
        count, command = _holding(settings, place, count, command)
    in_front = launchline.launcher_of(command)
    if not count and not in_front:
        place = placement.adopted(os.environ, place)
    if settings.rdzv_endpoint and not settings.nnodes and place.size == 1:
        reading.warnings.append("--rdzv-endpoint does nothing without --nnodes")
    on_each_host = settings.nnodes or settings.nproc_per_node
    if settings.spare and not on_each_host:
        raise Refusal("--spare needs --nnodes. Under a launcher, unused hosts are spares already.")
    if on_each_host:
        from rankguard_launcher.commands import hosts

        place = hosts.settle(reading, place, "-n" if count else in_front)
    if (count or on_each_host) and not settings.serve:
        settings.each = True  # we are the launcher, and ranks need some way to know their places
    if count and in_front:
        raise Refusal(f"-n starts ranks by itself. Give the count to {in_front} instead.")
    if place.size > 1 and (count or in_front):
        raise Refusal(
            f"this is one of {place.size} ranks already, and each would start a job of its own. "
            f"Drop either the outer launcher or {'-n' if count else in_front}."
        )
    if not count and not in_front:
        _check_for_other_launchers(place, command, bool(on_each_host))
    if place.size > 1 and settings.max_restarts and settings.serve:
        raise Refusal(
            "--max-restarts needs rankguard in front of the launcher, or -n: "
            "a served job uses MPI, which cannot start twice in one launch"
        )
    check_interface(settings)
    for plugin in plugins.of_hub(settings, only_features=True).values():
        plugin.check(settings)
    if settings.serve and not (count or in_front or place.launcher):
        os.environ.update(mpi.without_ssh())  # for the server's world of one
    key, ranks_have_terminal = None, False
    if settings.rdzv_endpoint and (on_each_host or place.size > 1):
        from rankguard_launcher.commands import hosts

        key = hosts.key(reading, place)
    run: Callable[[Main], Awaitable[int]]
    if on_each_host:
        run = partial(_on_each_host, place=place, settings=settings, command=command, key=key)
    elif count or in_front or (settings.max_restarts and place.size == 1):
        from rankguard_launcher.sites import launch

        if in_front:
            line = launchline.parse(command, flags.KNOWN)
            plan, command = launch.given(line), launch.command_of(line)
            ranks_have_terminal = not settings.serve and launch.leaves_terminal(line)
        else:
            plan = launch.local(settings, count, command) if count else launch.direct(1)
        run = partial(_in_front, launch=plan, settings=settings, command=command)
    else:
        from rankguard_launcher.launch import inside

        inside.run(place, settings, command, key, reading.warnings)
    runtime = Main(guard.split(_take_over, ranks_have_terminal))
    for warning in reading.warnings if place.rank == 0 else ():
        runtime.say(warning)
    runtime.run(run)


def check_interface(settings: Settings) -> None:
    if settings.interface and settings.interface not in (known := dict(net.interfaces())):
        raise Refusal(
            f"--interface: {settings.interface} has no address here that other hosts can reach. "
            f"Use one of: {', '.join(known) or 'none'}"
        )


# These load their modules only in the process that needs them.


async def _on_each_host(runtime: Main, **job: Any) -> int:
    from rankguard_launcher.launch.hosts import meeting

    return await meeting.run(runtime, **job)


async def _in_front(runtime: Main, **job: Any) -> int:
    from rankguard_launcher.launch import front

    return await front.run(runtime, **job)


def _take_over(notes: dict[str, Any], signum: int) -> NoReturn:
    from rankguard_launcher.drivers import takeover

    takeover.as_guard(notes, signum)


def _holding(
    settings: Settings, place: placement.Place, count: int | None, launcher: list[str]
) -> tuple[int | None, list[str]]:
    """The task is our own. One rank gets a rankguard in front too, which can restart it."""
    holder = python.command("rankguard._client.holder", settings.interface or "")
    if not launcher:
        return count or (1 if place.size == 1 else None), holder
    command = [*launcher, *["--"] * (launcher[-1] != "--"), *holder]
    if not launchline.launcher_of(launcher) or launchline.parse(command).command != holder:
        raise Refusal("--hold takes no command, only -n N, or srun or mpirun with its options")
    return count, command


def _check_for_other_launchers(place: placement.Place, command: list[str], is_told: bool) -> None:
    """Behind one, ranks would have no supervisor. Inside one, each would be rank 0 of 1."""
    if name := launchline.other_launcher_of(command):
        raise Refusal(
            f"rankguard cannot watch the ranks that {name} starts. Put it in front of srun or "
            f"mpirun instead. To run {name} as one plain program, give rankguard -n 1."
        )
    other = None if is_told else placement.stranger(os.environ, place)
    # torchrun sets those variables anew, so on each of an operator's pods it is one program.
    if other and not (other.launcher == placement.TORCH and launchline.is_torchrun(command)):
        raise Refusal(
            f"{placement.evidence(other, os.environ)}: {other.launcher} started this as one rank "
            f"of a job, and there rankguard cannot find the others. Put rankguard in front of "
            f"srun, mpirun or torchrun, or give it --nnodes and --rdzv-endpoint. If this is a job "
            f"of its own, give rankguard -n 1.",
            codes.CANNOT_START,
        )
