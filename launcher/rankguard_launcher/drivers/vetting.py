"""Checking a spare host: the launcher runs `main` there, which runs the probe if there is one."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from rankguard_launcher.model import text
from rankguard_launcher.model.settings import HOOK_VARIABLE, OFF, Settings
from rankguard_launcher.sites import hostpool, launch, placement
from rankguard_launcher.sites.launchline import Line
from rankguard_launcher.system import python, short_command
from rankguard_launcher.system.runtime import Runtime

_LAUNCH_WAIT = 30.0
_MARK = "rankguard's check:"  # the launcher may print more, and may label our line


def start(
    runtime: Runtime, settings: Settings, line: Line, host: str, done: Callable[[str], object]
) -> Callable[[], object]:
    """Call back with the problem, if any. Returns a way to kill the check."""

    def answered(answer: short_command.Answer) -> None:
        status, output = answer
        if _MARK in output:
            done(output.partition(_MARK)[2].partition("\n")[0].strip())
        elif status is None:
            done(f"it gave no answer within {text.duration(wait)}")
        else:
            said = next((each for each in output.splitlines() if each.strip("- ")), "")
            done(f"{line.launcher} could not run anything there: {said}")

    probe = settings.probe if settings.probe_interval < OFF else None
    wait = min(_LAUNCH_WAIT, settings.peer_timeout, settings.startup_timeout)
    wait += settings.probe_interval * settings.probe_retries if probe else 0
    arguments = map(str, (probe or "", settings.probe_interval, settings.probe_retries))
    command = python.command("rankguard_launcher.entry", *arguments, function="vet")
    plan = launch.on_hosts(settings, hostpool.for_one_command(line), {host: 1}, True, command)
    return short_command.start(runtime, plan.argv, plan.environ, wait, answered, lines=100)


def main() -> NoReturn:
    Runtime().run(_check)


async def _check(runtime: Runtime) -> int:
    from rankguard_launcher.drivers.rank.probe import outcome

    probe, interval, tries, problem = sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), ""
    for _ in range(tries if probe else 0):
        environ = placement.without_world(os.environ) | {HOOK_VARIABLE: "probe"}
        status, output = await short_command.run(
            runtime, ["/bin/sh", "-c", probe], environ, interval, 1
        )
        problem = "" if status == 0 else f"the probe {outcome(status, interval)}: {output}"
        if not status:
            break
    print(_MARK, problem.removesuffix(": "), flush=True)
    return 0
