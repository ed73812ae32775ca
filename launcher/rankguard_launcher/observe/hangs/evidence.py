"""All that bears on which rank holds the others up. rules/hang/ draws the conclusion."""

import contextlib
import linecache
import os

from rankguard_launcher.drivers.agent.plugin import Facts
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.drivers.agent.waiting import WaitWatch
from rankguard_launcher.model import protocol as p
from rankguard_launcher.observe.collectives import Collectives, flight
from rankguard_launcher.observe.collectives.members import ALL, WAITS
from rankguard_launcher.observe.stacks import Stacks
from rankguard_launcher.rules.hang.stacks import has_frames, innermost, main
from rankguard_launcher.system.background import Background

_MUTE_AFTER = 1.5
_RAISING_WAIT = 0.5  # ranks time out together, and this one may be about to say so
_SOURCE_WAIT, _DISK_WAIT = 0.2, 1.0
_STAY = 2.0
_KILL_WAIT = 0.5  # for a debugger that is late, so that the other evidence is not late too
_LOOKS_OUTSIDE_MPI = 12  # that many show that a rank does not wait there


async def gather(of: Processes, purpose: str, deadline: float) -> Facts:
    """With several members, the command is a launcher, and they are its `inner` ranks."""
    collectives, stacks = of.plugin(Collectives), of.plugin(Stacks).reader
    loop, members, world = of.loop, collectives.members, of.world
    of_mpi: Facts = {"uses_mpi": world.uses_mpi, "at_barrier": world.at_barrier}
    if purpose == p.STRANDED and not world.at_barrier:  # the job may well be healthy
        of_mpi["in_mpi"] = await _stays_in_mpi(of)
        if not of_mpi["in_mpi"]:
            return of_mpi
    started, families = loop.now, stacks.families()
    question = ALL if purpose in (p.STALLED, p.TIMEOUT) else WAITS  # whether the job is ending
    for member in members:
        member.dumps.pop(question, None)
        member.ask(question)
    inner = {member: f"inner {member.pid}" for member in members if len(members) > 1}
    families |= {inner.get(one, "stack"): family for one in members if (family := one.family())}
    texts = await stacks.of_python(families, deadline)
    if purpose != p.TIMEOUT and not has_frames(texts["stack"]):
        family, until = families["stack"], deadline - _KILL_WAIT
        texts["stack"] = await stacks.with_native(family, texts["stack"], purpose, until)
    awaited = [member for member in members if not member.is_stopped()]
    await loop.until(
        lambda: not any(m.owes(question) for m in awaited), started + _MUTE_AFTER - loop.now
    )
    facts = of_mpi | await _of_command(of, started + _RAISING_WAIT * (purpose == p.TIMEOUT))
    is_told = has_frames(texts["stack"]) and not innermost(texts["stack"])  # by a native stack
    if world.uses_mpi and purpose in (p.STALLED, p.WARNING) and not is_told and of.family():
        facts["in_mpi"] = await _waits_in_mpi(of, deadline - _DISK_WAIT)
    if members and (place := innermost(main(texts["stack"]))):
        facts["line"] = await _source(of, *place)
    facts |= {name: texts[name] for name in ("stack", "task_stack")}
    dumps = {}
    for member in members if not collectives.trouble else ():
        rank = member.rank if inner else of.place.rank
        dumps[rank], entries = flight.read(member.dumps.pop(question, member.dumps.get("", [])))
        own: Facts = {"torch": flight.facts(member, entries)} if member.counts else {}
        if not inner:
            facts |= own
        elif rank is not None:
            own |= {"rank": rank, "stack": texts.get(inner[member], ""), "beats": 0}
            own |= {"running": bool(member.family()), "stopped": member.is_stopped()}
            facts.setdefault("inner", []).append(own)
    return facts | {"has_dump": await _keep(of, dumps, min(deadline - loop.now, _DISK_WAIT))}


async def _of_command(of: Processes, until: float) -> Facts:
    if not (child := of.children.get("rank")):
        return {}
    await of.loop.until(lambda: child.gave_up or child.gone, until - of.loop.now)
    unseen = child.output.last_lines_of_both() if child.output and child.output.is_hidden else ""
    return {"gave_up": child.gave_up, "unseen_lines": unseen}


async def _waits_in_mpi(of: Processes, deadline: float) -> bool | None:
    """A Python stack does not show that. None if the rank could not be looked at by the deadline.

    It counts looks and not seconds, since a rank that is frozen or starved shows nothing.
    """

    def waits() -> bool:
        return waiting.rules.state in (p.IN_MPI, p.AT_BARRIER)

    loop = of.loop
    waiting = WaitWatch(of.parent, of.children["rank"].pid, of.world, None)
    is_seen = await loop.until(
        lambda: waits() or waiting.rules.looks > _LOOKS_OUTSIDE_MPI, deadline - loop.now
    )
    waiting.stop()
    return waits() if is_seen and waiting.rules.state != p.UNSEEN else None


async def _stays_in_mpi(of: Processes) -> bool:
    """Every look must find it there, and the first that does not is the last."""
    if not of.family():
        return False
    waiting = WaitWatch(of.parent, of.children["rank"].pid, of.world, None)
    rules = waiting.rules
    await of.loop.until(lambda: rules.has_been_elsewhere, _STAY)
    waiting.stop()
    return rules.state == p.IN_MPI and not rules.has_been_elsewhere


async def _source(of: Processes, file: str, number: str) -> str:
    background, lines = Background(of.loop), list[str]()
    background.do(lambda: lines.append(linecache.getline(file, int(number))[:500]))
    await background.finish(_SOURCE_WAIT)
    return "".join(lines)


async def _keep(of: Processes, dumps: dict[int | None, bytes], patience: float) -> bool:
    """Beside the record, under the names that PyTorch's torchfrtrace looks for."""

    def write(folder: str) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
            for rank, dump in dumps.items():
                with open(os.path.join(folder, f"rank_{rank}"), "wb") as file:
                    file.write(dump)
                kept.append(rank)

    kept: list[int | None] = []
    dumps = {rank: dump for rank, dump in dumps.items() if dump}
    if dumps and (folder := of.job["flight"]):
        background = Background(of.loop)
        background.do(lambda: write(folder))
        await background.finish(patience)
    return bool(kept)
