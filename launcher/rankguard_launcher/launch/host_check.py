"""Checking a spare host: the launcher runs `main` there, which runs the probe if there is one."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from rankguard_launcher.drivers import takeover
from rankguard_launcher.features.probe import run_once
from rankguard_launcher.model import text
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.rules.probe import Probe
from rankguard_launcher.sites import hostpool, launch
from rankguard_launcher.sites.launchline import CommandLine
from rankguard_launcher.system import guard, python, short_command
from rankguard_launcher.system.runtime import Main

_LAUNCH_WAIT = 30.0
_MARK = "rankguard's check:"  # the launcher may print more, and may label our line


async def run(
    runtime: Main,
    settings: Settings,
    line: CommandLine,
    host: str,
    is_called_off: Callable[[], object],
) -> str:
    """Returns the host's problem, if it has one."""
    probe = settings.probe if settings.probe_interval < OFF else None
    wait = min(_LAUNCH_WAIT, settings.peer_timeout, settings.startup_timeout)
    wait += settings.probe_interval * settings.probe_retries if probe else 0
    arguments = map(str, (probe or "", settings.probe_interval, settings.probe_retries))
    command = python.command("rankguard_launcher.entry", *arguments, function="check_host")
    plan = launch.on_hosts(hostpool.for_one_command(line), {host: 1}, True, command)
    status, output = await short_command.run(
        runtime, plan.argv, plan.environ, wait, 100, is_called_off
    )
    if _MARK in output:
        return output.partition(_MARK)[2].partition("\n")[0].strip()
    if status is None:
        return f"it gave no answer within {text.duration(wait)}"
    said = next((each for each in output.splitlines() if each.strip("- ")), "")
    return f"{line.launcher} could not run anything there: {said}"


def main() -> NoReturn:
    Main(guard.split(takeover.as_guard)).run(_check)


async def _check(runtime: Main) -> int:
    probe, interval, retries = sys.argv[1:]
    settings = Settings(probe=probe, probe_interval=float(interval), probe_retries=int(retries))
    rules, has_passed, failure = Probe(settings, runtime.loop.now), not probe, None
    while not (has_passed or failure):
        has_passed, failure = await run_once(runtime, settings, os.environ, rules)
    said = [failure.message, *failure.detail.splitlines()[-1:]] if failure else []
    print(_MARK, ": ".join(said), flush=True)
    return 0
