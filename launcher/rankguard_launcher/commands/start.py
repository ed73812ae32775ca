"""From a command line to a form of job: in front of a launcher, inside one, or on each host."""

import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from rankguard._wire import net
from rankguard_launcher.commands.options import Reading
from rankguard_launcher.model import codes
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import launchline, mpi, placement
from rankguard_launcher.system import python
from rankguard_launcher.system.runtime import Runtime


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
            "a served job uses MPI, whose world cannot be made twice in one launch"
        )
    if settings.interface and settings.interface not in (known := dict(net.interfaces())):
        names = ", ".join(known) or "none"
        raise Refusal(
            f"--interface: {settings.interface} has no address here (these have: {names})"
        )
    if settings.mlflow:
        from rankguard_launcher.sinks import mlflow

        if not mlflow.is_installed():
            raise Refusal(
                "--mlflow needs MLflow, rankguard's extra [mlflow]: pip install mlflow",
                codes.CANNOT_START,
            )
    if settings.wandb:
        from rankguard_launcher.sinks import wandb

        if not wandb.is_installed():
            raise Refusal(
                "--wandb needs Weights & Biases, rankguard's extra [wandb]: pip install wandb",
                codes.CANNOT_START,
            )
        if not settings.state_dir:
            raise Refusal("--wandb finds the job's runs through --state-dir, which is off")
    if settings.serve and not (count or in_front or place.launcher):
        os.environ.update(mpi.without_ssh())  # for the server's world of one
    run: Callable[[Runtime], Awaitable[int]]
    key = None
    ranks_have_terminal = bool(place.launcher) and not os.isatty(0)  # if the launcher left us one
    if settings.rdzv_endpoint and (on_each_host or place.size > 1):
        from rankguard_launcher.commands import hosts

        key = hosts.key(reading, place)
    if on_each_host:
        from rankguard_launcher.drivers.hosts import meeting

        run = partial(meeting.run, place=place, settings=settings, command=command, key=key)
    elif count or in_front or (settings.max_restarts and place.size == 1):
        from rankguard_launcher.drivers.hub import front
        from rankguard_launcher.sites import launch

        if in_front:
            line = launchline.parse(command)
            plan, command = launch.given(settings, line), launch.command_of(line)
            ranks_have_terminal = not settings.serve and launch.leaves_terminal(line)
        else:
            plan = launch.local(settings, count, command) if count else launch.direct(1)
        run = partial(front.run, launch=plan, settings=settings, command=command)
    else:
        from rankguard_launcher.drivers import launched

        run = partial(launched.run, place=place, settings=settings, command=command, key=key)
    runtime = Runtime(_finish_record, ranks_have_terminal)
    for warning in reading.warnings if place.rank == 0 else ():
        runtime.say(warning)
    runtime.run(run)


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


def _finish_record(notes: dict[str, Any], signum: int) -> int:
    from rankguard_launcher.sinks import leftover_record

    return leftover_record.finish_as_guard(notes, signum)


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
