"""Watching what a command that has succeeded left running. rules/rank/leftovers.py judges it."""

from collections.abc import Callable
from typing import NamedTuple

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.rules.rank.leftovers import SETTLE, Outcome, Sighting, Wait
from rankguard_launcher.sites import slurm
from rankguard_launcher.system import inflight, procfs
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.work import Work

_PAUSE = 0.5
_ESTABLISHED = "01"


class Launcher(NamedTuple):
    """What the launcher would do about leftovers."""

    awaited: set[str]  # the streams whose end it waits for, as /proc names them
    would_kill: Callable[[Process], bool] = lambda _: False


def srun(streams: set[str], groups: set[int]) -> Launcher:
    """`groups` are the process groups of the rank's commands."""
    match slurm.proctrack():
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
    rules, say_at, work = Wait(stop_timeout, loop.now), loop.now + SETTLE + _PAUSE, Work()
    while not (children.are_gone or is_called_off()):
        alive = [process for process in children.everything() if process.state != "Z"]
        processes = [process for process in alive if not launcher.would_kill(process)]
        if alive and not processes:
            break
        files = {process: set(process.files().values()) for process in processes}
        holders = [process for process in processes if files[process] & launcher.awaited]
        may_wake = any(_may_wake(process, files[process], stop_timeout) for process in processes)
        seen = Sighting(work.is_new(processes, loop.now), bool(holders), may_wake)
        if (outcome := rules.judge(seen, loop.now)) is not Outcome.WAIT:
            return outcome
        if loop.now >= say_at:
            send(p.Trouble("leftovers", _why(holders or processes, seen, stop_timeout)))
            say_at = float("inf")
        send(p.Finishing(needs=SETTLE, is_unfinished=True))
        await loop.until(lambda: children.are_gone or is_called_off(), _PAUSE)
    return Outcome.IDLE


def _may_wake(process: Process, files: set[str], within: float) -> bool:
    if process.state == "T":
        return False
    if (nap := inflight.nap(process)) is not None:
        return nap < within
    if not any(name.startswith("socket:") for name in files):
        return False
    tables = (procfs.read(process.pid, f"net/{name}") for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return any(row[3] == _ESTABLISHED and f"socket:[{row[9]}]" in files for row in rows)


def _why(processes: list[Process], seen: Sighting, stop_timeout: float) -> str:
    names, limit = ", ".join(map(str, processes[:4])), text.duration(stop_timeout)
    start = f"the command has finished, and has left {names} running"
    if seen.hold_output:
        return f"{start}. Waiting until that exits, or does nothing for {limit} (--stop-timeout)"
    return f"{start}. Waiting up to {limit} (--stop-timeout) for that to exit"
