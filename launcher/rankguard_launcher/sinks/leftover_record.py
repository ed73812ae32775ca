"""Finishing the record of a job whose hub is gone. Its guard does this, and so does the deputy."""

import contextlib
import os
import subprocess
import time
from typing import Any

from rankguard_launcher.model import codes, text
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.model.verdict import NODE_LOST, Verdict, of_lost_hub
from rankguard_launcher.sinks import metrics, mlflow, store, summary, wandb
from rankguard_launcher.sinks.hooks import Hook
from rankguard_launcher.sinks.record import describe
from rankguard_launcher.sinks.timeline import epoch_of, timestamp
from rankguard_launcher.sites import tickets
from rankguard_launcher.system.runtime import Runtime, write_to_stderr
from rankguard_launcher.system.worker import Worker


def finish_as_guard(notes: dict[str, Any], signum: int) -> int:
    """Its worker was killed. Returns the exit code."""
    if "job" not in notes:
        return codes.LOST
    job, message = notes["job"], f"rankguard itself was killed by {text.signal_name(signum)}"
    cause = Cause(NODE_LOST, codes.LOST, message, None if job["in_front"] else 0, job["host"])
    values, code = notes.get("so_far") or (cause.values(), codes.LOST)
    tickets.withdraw(notes.get("rendezvous", ""))
    record = _finish(job, Cause(*values), code, always_say=False)
    if job["hooks"]["on_exit"]:
        hook = Hook("on_exit", job, record, _saved_at(job), record["exit_code"])
        if words := hook.run_once_with_no_loop():
            write_to_stderr(text.prefixed(words))
    return int(record["exit_code"])


async def finish_as_deputy(
    runtime: Runtime, job: dict[str, Any], cause: Cause, code: int, silent: bool
) -> None:
    """After a partition, the hub's own summary may never reach the user."""
    paths: list[str] = []
    worker, record = Worker(runtime.loop), {"status": "FAILED", "cause": describe(cause)}
    worker.do(lambda: record.update(_finish(job, cause, code, always_say=silent)))
    worker.do(lambda: paths.append(_saved_at(job)))
    trackers = mlflow.TIMEOUT * bool(job["tracking"]) + wandb.TIMEOUT * bool(job.get("wandb"))
    await worker.finish(1 + trackers)
    if job["hooks"]["on_exit"]:
        await Hook("on_exit", job, record, "".join(paths), code).run_once(runtime)


def _finish(job: dict[str, Any], cause: Cause, code: int, always_say: bool) -> dict[str, Any]:
    record: dict[str, Any] = {"started_at": timestamp(time.time()), "phases": [], "seconds": {}}
    for target in job["records"]:
        with contextlib.suppress(OSError, ValueError):
            record = store.load(target)
            break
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
        _save(job, record)
    tickets.withdraw(job["ticket_file"])
    # Even if another finished the record: it may not have lived to do these.
    if job.get("metrics"):
        metrics.finish_without_hub(job, record)
    if job["tracking"]:
        _end_tracking(job, record)
    if job.get("wandb") and (words := wandb.end_with_no_loop(record, job)):
        write_to_stderr(text.prefixed(words))
    return record


def _saved_at(job: dict[str, Any]) -> str:
    return next(filter(os.path.exists, reversed(job["records"])), "")


def _save(job: dict[str, Any], record: dict[str, Any]) -> None:
    for target in job["records"]:
        with contextlib.suppress(OSError):
            store.save(target, record)


def _end_tracking(job: dict[str, Any], record: dict[str, Any]) -> None:
    argv = mlflow.end_command(record, job)
    with contextlib.suppress(subprocess.TimeoutExpired):
        output = subprocess.run(argv, capture_output=True, timeout=mlflow.TIMEOUT).stdout
        ended = mlflow.run_id_in(output.decode(errors="replace"))
        if ended and ended != record.get("mlflow_run"):
            _save(job, record | {"mlflow_run": ended})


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
