"""Finishing the record of a job whose hub is gone. Its guard does this, and so does the deputy.

Any of its files may hang, so each call has a time limit.
"""

import contextlib
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard_launcher.model import codes, text
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.model.verdict import NODE_LOST, Verdict, of_lost_hub
from rankguard_launcher.sinks import files, metrics, mlflow, store, summary, wandb
from rankguard_launcher.sinks.hooks import Hook
from rankguard_launcher.sinks.record import describe
from rankguard_launcher.sinks.timeline import epoch_of, timestamp
from rankguard_launcher.sites import tickets
from rankguard_launcher.system.patience import Call
from rankguard_launcher.system.runtime import Runtime, write_to_stderr
from rankguard_launcher.system.worker import Worker

_FILE_WAIT = 2.0


def finish_as_guard(notes: dict[str, Any], signum: int) -> int:
    """Its worker was killed. Returns the exit code."""
    if "job" not in notes:
        return codes.LOST
    job, message = notes["job"], f"rankguard itself was killed by {text.signal_name(signum)}"
    cause = Cause(NODE_LOST, codes.LOST, message, None if job["in_front"] else 0, job["host"])
    values, code = notes.get("so_far") or (cause.values(), codes.LOST)
    if rendezvous := notes.get("rendezvous"):
        _try(partial(tickets.withdraw, rendezvous))
    record, saved_at = _finish(job, Cause(*values), code, always_say=False)
    if job["hooks"]["on_exit"]:
        hook = Hook("on_exit", job, record, saved_at, record["exit_code"])
        if words := hook.run_once_with_no_loop():
            write_to_stderr(text.prefixed(words))
    return int(record["exit_code"])


async def hub_goes_on(runtime: Runtime, job: dict[str, Any], has_told_cause: bool) -> bool:
    """Whether the record has news that never reached us, so that it is we who are cut off."""

    def look() -> None:
        record, _ = _load(job)
        has_ended_attempt = len(record.get("attempts", ())) >= job["attempt"]
        has_news = has_ended_attempt or (record.get("cause") and not has_told_cause)
        answers.append(bool(has_news and not record.get("finished_at")))

    worker, answers = Worker(runtime.loop), list[bool]()
    worker.do(look)
    await worker.finish(1)
    return any(answers)


async def finish_as_deputy(
    runtime: Runtime, job: dict[str, Any], cause: Cause, code: int, silent: bool
) -> None:
    """After a partition, the hub's own summary may never reach the user."""
    # The last of these counts: the record, and where it is saved.
    results = [({"status": "FAILED", "cause": describe(cause)}, "")]
    worker = Worker(runtime.loop)
    worker.do(lambda: results.append(_finish(job, cause, code, always_say=silent)))
    trackers = mlflow.TIMEOUT * bool(job["tracking"]) + wandb.TIMEOUT * bool(job.get("wandb"))
    await worker.finish(2 * _FILE_WAIT + trackers)
    if job["hooks"]["on_exit"]:
        await Hook("on_exit", job, *results[-1], code).run_once(runtime)


def _try(chore: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        Call(chore).result(_FILE_WAIT)


def _load(job: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The record, and those of its places that answer. One that does not may hold a true ending."""
    records, targets = [], list(job["records"])
    for target in job["records"]:
        try:
            records.append(Call(partial(store.load, target)).result(_FILE_WAIT))
        except TimeoutError:
            targets.remove(target)
        except (OSError, ValueError):
            pass
    blank = {"started_at": timestamp(time.time()), "phases": [], "seconds": {}}
    return next((r for r in records if r.get("id", job["id"]) == job["id"]), blank), targets


def _finish(
    job: dict[str, Any], cause: Cause, code: int, always_say: bool
) -> tuple[dict[str, Any], str]:
    """Returns the record, and a file that holds it, if one does."""
    record, targets = _load(job)
    copies = list(map(store.destination, targets))
    if known := record.get("cause"):  # the hub saw more than we did
        facts = {name: value for name, value in known.items() if name in Cause.FIELDS}
        cause = Cause(**{"code": code, **facts})
    verdict = of_lost_hub(cause, record.get("exit_code") or code)
    if always_say or not record.get("finished_at"):
        write_to_stderr(text.prefixed(summary.summary(verdict)))
    if not record.get("finished_at"):
        del record.setdefault("attempts", [])[job["attempt"] - 1 :]  # a restart was on its way
        _close(record, verdict)
        record.update(format=store.FORMAT, mlflow_run=job["tracking"] and job["tracking"]["run"])
        _save(copies, record)
    _try(partial(tickets.withdraw, job["ticket_file"]))
    # Even if another finished the record: it may not have lived to do these.
    if job.get("metrics"):
        _try(partial(metrics.finish_without_hub, job, record))
    if job["tracking"]:
        _end_tracking(job, record, copies)
    if job.get("wandb") and (words := wandb.end_with_no_loop(record, job)):
        write_to_stderr(text.prefixed(words))
    return record, _saved_at(job, targets)


def _saved_at(job: dict[str, Any], targets: list[str]) -> str:
    for target in reversed(targets):
        with contextlib.suppress(OSError):
            if store.is_record(Call(partial(files.read, target)).result(_FILE_WAIT), job["id"]):
                return target
    return ""


def _save(copies: list[files.Destination], record: dict[str, Any]) -> None:
    for copy in copies:
        _try(partial(store.save, copy, record))


def _end_tracking(
    job: dict[str, Any], record: dict[str, Any], copies: list[files.Destination]
) -> None:
    argv = mlflow.end_command(record, job)
    with contextlib.suppress(subprocess.TimeoutExpired):
        output = subprocess.run(argv, capture_output=True, timeout=mlflow.TIMEOUT).stdout
        ended = mlflow.run_id_in(output.decode(errors="replace"))
        if ended and ended != record.get("mlflow_run"):
            _save(copies, record | {"mlflow_run": ended})


def _close(record: dict[str, Any], verdict: Verdict) -> None:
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
