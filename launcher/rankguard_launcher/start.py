"""From a command line to one of the two forms of a job: in front of a launcher, or inside one."""

import os
import signal
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from rankguard import _net
from rankguard_launcher.options import Reading
from rankguard_launcher.schedulers import launchline, placement
from rankguard_launcher.system import guard
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.text import Refusal


def start(reading: Reading, count: int | None, command: list[str]) -> NoReturn:
    """Whatever can be refused is refused here, before a process starts."""
    settings, place = reading.settings, placement.detect(os.environ)
    in_front = launchline.is_launcher(command[0])
    if count and in_front:
        raise Refusal(f"-n starts ranks by itself. Give the count to {command[0]} instead.")
    if place.size > 1 and (count or in_front):
        raise Refusal(
            f"this is one of {place.size} ranks already, and each would start a job of its own. "
            f"Drop either the outer launcher or {'-n' if count else command[0]}."
        )
    if place.size > 1 and settings.max_restarts:
        raise Refusal("--max-restarts needs rankguard in front of the launcher, or -n")
    if settings.interface and settings.interface not in (known := dict(_net.interfaces())):
        names = ", ".join(known) or "none"
        raise Refusal(
            f"--interface: {settings.interface} has no address here (these have: {names})"
        )
    if settings.mlflow:
        from rankguard_launcher.lead import tracker

        if not tracker.is_installed():
            raise Refusal(
                "--mlflow needs MLflow, rankguard's extra [mlflow]: pip install mlflow", 125
            )
    run: Callable[[Runtime], int]
    if count or in_front or settings.max_restarts:
        from rankguard_launcher.lead import front, launch

        if in_front:
            launcher, command = launchline.split(command)
            plan = launch.given(settings, launcher)
        else:
            plan = launch.local(settings, count) if count else launch.direct(settings, 1)
        run = partial(front.run, launch=plan, settings=settings, command=command)
    else:
        from rankguard_launcher.lead import inside

        run = partial(inside.run, place=place, settings=settings, command=command)
    signal.pthread_sigmask(signal.SIG_BLOCK, guard.WATCHED)
    runtime = Runtime(keep_input=place.rank == 0)
    for warning in reading.warnings if place.rank == 0 else ():
        runtime.say(warning)
    runtime.run(run)
