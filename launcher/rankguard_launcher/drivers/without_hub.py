"""Finishing the record of a job whose hub is gone. Its guard does this, and so does the deputy.

Any of its files may hang, so each call has a time limit.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from rankguard_launcher.drivers import plugins
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.model.verdict import Verdict, of_lost_hub
from rankguard_launcher.sinks import hooks, store, summary
from rankguard_launcher.sinks.record import describe
from rankguard_launcher.sinks.timeline import epoch_of, timestamp
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import background, files
from rankguard_launcher.system.runtime import Runtime

T = TypeVar("T")
Json = dict[str, Any]

_FILE_WAIT = 2.0


async def hub_goes_on(
    runtime: Runtime, job: Json, has_told_cause: bool, copy: Json | None = None
) -> bool:
    """Whether the record has news that never reached us, so that it is we who are cut off."""
    record, _ = await _load(runtime, job)
    known = len(copy["attempts"]) if copy else job["attempt"] - 1
    has_ended_attempt = len(record.get("attempts", ())) > known
    has_news = has_ended_attempt or (record.get("cause") and not has_told_cause)
    return bool(has_news and not record.get("finished_at"))


async def finish(
    runtime: Runtime,
    job: Json,
    cause: Cause,
    code: int,
    always_say: bool = False,
    copy: Json | None = None,
) -> int:
    """Returns the job's code. After a partition, the hub's summary may never reach the user."""

    async def save() -> None:
        for file in destinations:
            await _try(runtime, partial(store.save, file, record))

    record, targets = await _load(runtime, job)
    record = record if "id" in record else copy or record
    destinations = list(map(store.destination, targets))
    if known := record.get("cause"):  # the hub saw more than we did
        facts = {name: value for name, value in known.items() if name in Cause.FIELDS}
        cause = Cause(**{"code": code, **facts})
    verdict = of_lost_hub(cause, record.get("exit_code") or code)
    if always_say or not record.get("finished_at"):
        runtime.say(summary.summary(verdict))
    if not record.get("finished_at"):
        del record.setdefault("attempts", [])[job["attempt"] - 1 :]  # a restart was on its way
        _close(record, verdict)
        record["format"] = store.FORMAT
        await save()
    for path in job["tickets"]:
        await _try(runtime, partial(tickets.withdraw, path))
    # Even if another has finished the record: it may not have lived to do these.
    for row, note in job["endings"].items():
        corrections = await plugins.load(row).end(runtime, note, job, record)
        if any(record.get(name) != value for name, value in corrections.items()):
            record |= corrections
            await save()
    if job["hooks"]["on_exit"]:
        await hooks.on_exit(runtime, job, record, await _saved_at(runtime, job, targets))
    return int(record["exit_code"])


async def free_allocation(runtime: Runtime, job: Json, cause: Cause, code: int) -> None:
    """The hub was in a batch script, and Slurm keeps a job running whose script's host is lost."""
    from rankguard_launcher.sites import slurm_batch_host

    words = text.prefixed(summary.summary(of_lost_hub(cause, code)))
    node, most_requeues = job["batch_host"]
    await slurm_batch_host.settle(runtime, node, most_requeues, words)


async def _try(runtime: Runtime, chore: Callable[[], T]) -> T | None:
    return await background.attempt(runtime.loop, chore, _FILE_WAIT)


async def _load(runtime: Runtime, job: Json) -> tuple[Json, list[str]]:
    """The record, and those of its places that answer. One that does not may hold a true ending."""
    records, targets = [], list(job["records"])
    for target in job["records"]:
        try:
            records.append(
                await background.call(runtime.loop, partial(store.load, target), _FILE_WAIT)
            )
        except TimeoutError:
            targets.remove(target)
        except (OSError, ValueError):
            pass
    blank = {"started_at": timestamp(time.time()), "phases": [], "seconds": {}}
    return next((r for r in records if r.get("id", job["id"]) == job["id"]), blank), targets


async def _saved_at(runtime: Runtime, job: Json, targets: list[str]) -> str:
    for target in reversed(targets):
        if store.is_record(await _try(runtime, partial(files.read, target)) or b"", job["id"]):
            return target
    return ""


def _close(record: Json, verdict: Verdict) -> None:
    now, was_ending = time.time(), bool(record.get("cause"))
    ending = {
        "status": verdict.status,
        "exit_code": verdict.code,
        "cause": describe(verdict.causes[0]),
        "finished_at": timestamp(now),
    }
    attempts = record["attempts"]
    began = attempts[-1]["finished_at"] if attempts else record["started_at"]
    attempts.append({"started_at": began, **ending})
    record.update(ending)
    open_phases = [phase for phase in record["phases"] if not phase["finished_at"]]
    for phase in open_phases:
        phase["finished_at"] = record["finished_at"]
    seconds = record["seconds"]
    rest = now - epoch_of(record["started_at"]) - sum(seconds.values())
    name = "shutdown" if was_ending else open_phases[-1]["name"] if open_phases else "other"
    seconds[name] = round(seconds.get(name, 0) + rest, 3)
