"""What a guard does when its child is killed, and a thin parent when its agent is.

Both are subreapers, and both have been left notes. They let a save finish, end everything, and
finish the record if the hub has died too.
"""

import os
import select
import signal
import sys
import time
from collections import defaultdict
from functools import partial
from typing import Any, NoReturn

from rankguard_launcher.drivers import ending, without_hub
from rankguard_launcher.drivers.agent.delivery import Recipients
from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.verdict import NODE_LOST
from rankguard_launcher.sites import pmi
from rankguard_launcher.system import forks, guard, pump, shm
from rankguard_launcher.system.inflight import inspect
from rankguard_launcher.system.runtime import Main

_LOOK_EVERY, _PEERS_WAIT = 0.02, 10.0

Notes = dict[str, Any]


def as_guard(notes: Notes, signum: int) -> NoReturn:
    _runtime(notes).run(partial(_as_guard, notes, signum))


async def _as_guard(notes: Notes, signum: int, runtime: Main) -> int:
    """Agents under a launcher have some time to end their ranks by themselves."""
    await runtime.loop.until(lambda: runtime.children.are_gone, notes.get("patience", 0))
    # All stop first. Or an agent would report the effects of our signals as the job's cause.
    runtime.children.signal_all(signal.SIGSTOP)
    files = shm.files_of(runtime.children.everything())
    runtime.children.signal_all(signal.SIGKILL)
    await ending.sweep(runtime, p.Sweep(False, 0), files)
    if not (job := notes.get("job")):
        return codes.LOST
    message = f"rankguard itself was killed by {text.signal_name(signum)}"
    if notes.get("others_go_on"):
        runtime.say(f"{message}; the other hosts go on")
        return codes.LOST
    cause = p.Cause(NODE_LOST, codes.LOST, message, None, job["host"])
    values, code = notes.get("so_far") or (cause.values(), codes.LOST)
    return await without_hub.finish(runtime, job, p.Cause(*values), code)


def as_parent() -> NoReturn:
    """Each argument has the purpose of some descriptors that were kept, a number, and those."""
    kept: dict[str, list[list[int]]] = defaultdict(list)
    for purpose, _, *fds in map(str.split, sys.argv[1:]):
        kept[purpose].append(list(map(int, fds)))
    for fd in forks.inheritable():
        os.set_inheritable(fd, False)
    for source, sink in kept["output"]:
        pump.start(source, sink)
    for one, other in kept["join"]:
        pump.start(os.dup(one), os.dup(other))
        pump.start(other, one)
    notes = guard.read_notes(kept["notes"][0][0]) if kept["notes"] else {}
    _runtime(notes).run(partial(_as_parent, notes, kept["barrier"]))


async def _as_parent(notes: Notes, barriers: list[list[int]], runtime: Main) -> int:
    """The host's parents leave together, since a launcher may answer one exit by killing all."""

    def is_saving() -> bool:
        """The command, a program behind it that was told to save, or whatever writes a file."""
        command = notes.get("command", 0)
        savers, family = {command, *notes.get("savers", ())}, runtime.children.family(command)
        return any(
            one.state != "Z" and (one.pid in savers or one.positions()) for one in inspect(family)
        )

    async def wait_while(condition: Any, until: float) -> None:
        while condition() and time.monotonic() < until and not is_told_to_kill():
            await runtime.loop.sleep(_LOOK_EVERY)

    def is_told_to_kill() -> bool:
        return any(isinstance(event, p.Signalled) and event.again for event in runtime.unheard)

    async def kill_if_told_to() -> None:
        await runtime.loop.until(is_told_to_kill)
        runtime.children.signal_all(signal.SIGKILL)

    async def meet_peers(until: float) -> None:
        if barriers:
            reading, writing = barriers.pop(0)
            os.close(writing)
            poller = select.poll()
            poller.register(reading, select.POLLHUP)
            await wait_while(lambda: not poller.poll(0), until)

    saves_until = notes.get("saves_until", 0)
    if time.monotonic() < saves_until:
        _deliver_if_pending(runtime, notes)
        runtime.children.signal_all(signal.SIGCONT)
    await wait_while(is_saving, saves_until)
    await meet_peers(saves_until)  # a served task may need our server for its save
    grace, files = notes.get("grace", 0), notes.get("shared_memory", ())
    if is_saving() and saves_until:  # it has had its signal and its time
        grace = 0
    graces_end = time.monotonic() + grace
    if grace:
        runtime.loop.start(kill_if_told_to())
    await ending.sweep(runtime, p.Sweep(False, grace), files)
    code = int(notes.get("code", codes.LOST))
    if notes.get("cause"):
        code = await without_hub.finish(runtime, notes["job"], p.Cause(*notes["cause"]), code)
    await meet_peers(max(saves_until, graces_end, time.monotonic()) + _PEERS_WAIT)
    pmi.hang_up(pmi.own_descriptor(), notes.get("pmi_version", 0))
    return 0 if notes.get("is_withheld") else code


def _deliver_if_pending(runtime: Main, notes: Notes) -> None:
    """The agent may have died with the job's signal on its way to this rank."""
    if notes.get("signum") and not notes.get("has_signal"):
        roots = runtime.children.roots_of(notes.get("command", 0))
        recipients = Recipients(roots, notes["signum"])
        entrusted = [program for _, program in recipients.entrusted]
        notes["savers"] = [process.pid for process in recipients.handlers + entrusted]
        for process in recipients.of_ending():
            process.send(notes["signum"])


def _runtime(notes: Notes) -> Main:
    if "shared_memory_before" in notes:
        shm.BEFORE = set(map(tuple, notes["shared_memory_before"]))
    runtime = Main()
    runtime.children.bystanders = set(notes.get("bystanders", ()))
    runtime.children.are_gone = False
    runtime.children.reap()
    return runtime
