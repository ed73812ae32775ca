"""Watching what a command that has succeeded left running. rules/ending/leftovers.py judges it."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.rules.ending.leftovers import SETTLE, AfterSuccess, Outcome
from rankguard_launcher.sites import slurm
from rankguard_launcher.system.inflight import inspect
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

_PAUSE = 0.5


class Launcher(NamedTuple):
    """What the launcher would do about leftovers."""

    awaited: set[str]  # the streams whose end it waits for, as /proc names them
    would_kill: Callable[[Process], bool] = lambda _: False


async def srun(runtime: Runtime, streams: set[str], groups: set[int]) -> Launcher:
    """`groups` are the process groups of the rank's commands."""
    match await slurm.proctrack(runtime):
        case "cgroup":
            return Launcher(streams, lambda _: True)
        case "pgid":
            return Launcher(streams, lambda process: process.group in groups)
        case "linuxproc":
            return Launcher(streams)
    return Launcher(set())  # as in a container. It may well kill them, so we set a limit


async def wait(
    runtime: Runtime,
    stop_timeout: float,
    launcher: Launcher,
    is_called_off: Callable[[], bool],
    send: Callable[[p.Message], object],
) -> Outcome:
    loop, children = runtime.loop, runtime.children
    rules, say_at = AfterSuccess(stop_timeout, loop.now), loop.now + SETTLE + _PAUSE
    while not (children.are_gone or is_called_off()):
        alive = [process for process in inspect(children.everything()) if process.state != "Z"]
        processes = [process for process in alive if not launcher.would_kill(process)]
        if alive and not processes:
            break
        holders = [one for one in processes if launcher.awaited & {*one.files().values()}]
        if (outcome := rules.judge(processes, bool(holders), loop.now)) is not Outcome.WAIT:
            return outcome
        if loop.now >= say_at:
            send(p.Warn("leftovers", _why(holders or processes, bool(holders), stop_timeout)))
            say_at = inf
        send(p.NeedsTime(needs=SETTLE, is_unfinished=True))
        await loop.until(lambda: children.are_gone or is_called_off(), _PAUSE)
    return Outcome.IDLE


def _why(processes: Sequence[Process], hold_output: bool, stop_timeout: float) -> str:
    names, limit = ", ".join(map(str, processes[:4])), text.duration(stop_timeout)
    start = f"the command has finished, and has left {names} running"
    if hold_output:
        return f"{start}. Waiting until they exit, or are idle for {limit} (--stop-timeout)"
    return f"{start}. Waiting up to {limit} (--stop-timeout) for them to exit"
