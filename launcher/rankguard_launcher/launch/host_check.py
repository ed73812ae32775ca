"""Checking a spare host: the launcher runs `main` there, which asks the GPUs and runs the probe."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

from rankguard_launcher.drivers import takeover
from rankguard_launcher.features.probe import run_once
from rankguard_launcher.model import text
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.observe.hardware import check
from rankguard_launcher.rules.probe import Probe
from rankguard_launcher.rules.run.stages import CheckHost
from rankguard_launcher.sites import containers, gpu_binding, hostpool, launch, slurm
from rankguard_launcher.sites.launchline import CommandLine
from rankguard_launcher.system import guard, python, short_command
from rankguard_launcher.system.runtime import Main, Runtime

_LAUNCH_WAIT = 30.0
_MARK = "rankguard's check:"  # the launcher may print more, and may label our line


async def run(
    runtime: Main,
    settings: Settings,
    line: CommandLine,
    order: CheckHost,
    ranks: int,
    is_called_off: Callable[[], object],
) -> str:
    """Returns the problem, if any, of a host that is to have so many ranks."""
    probe = settings.probe if settings.probe_interval < OFF else None
    wait = min(_LAUNCH_WAIT, settings.peer_timeout, settings.startup_timeout)
    wait += settings.probe_interval * settings.probe_retries if probe else 0
    can_requeue = bool(order.may_requeue and slurm.job_id()) and slurm.requeues() < settings.requeue
    asks_gpus = (order.is_spare or can_requeue) and settings.watch_hardware
    wait += check.WAIT * asks_gpus
    arguments = map(str, (probe or "", settings.probe_interval, settings.probe_retries, +asks_gpus))
    command = python.command("rankguard_launcher.entry", *arguments, function="check_host")
    plan = launch.on_hosts(hostpool.for_one_command(line, ranks), {order.host: 1}, True, command)
    # It must see all the job's GPUs on that host, and it runs our Python, outside any container.
    environ = containers.without(gpu_binding.without(plan.environ))
    status, output = await short_command.run(runtime, plan.argv, environ, wait, 100, is_called_off)
    if _MARK in output:
        return output.partition(_MARK)[2].partition("\n")[0].strip()
    if status is None:
        return f"it gave no answer within {text.duration(wait)}"
    said = next((each for each in output.splitlines() if each.strip("- ")), "")
    return f"{line.launcher} could not run anything there: {said}"


async def of_hardware(runtime: Runtime) -> str:
    """Returns this host's problem, if it has one."""
    return "; ".join(await check.faults(runtime))


def main() -> NoReturn:
    Main(guard.split(takeover.as_guard)).run(_check)


async def _check(runtime: Main) -> int:
    probe, interval, retries, asks_gpus = sys.argv[1:]
    if int(asks_gpus) and (problem := await of_hardware(runtime)):
        print(_MARK, problem, flush=True)
        return 0
    settings = Settings(probe=probe, probe_interval=float(interval), probe_retries=int(retries))
    rules, has_passed, failure = Probe(settings, runtime.loop.now), not probe, None
    while not (has_passed or failure):
        has_passed, failure = await run_once(runtime, settings, os.environ, rules)
    said = [failure.message, *failure.detail.splitlines()[-1:]] if failure else []
    print(_MARK, ": ".join(said), flush=True)
    return 0
