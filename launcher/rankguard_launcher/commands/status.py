"""`rankguard status`: the latest jobs, and the ranks of one that runs."""

import math
import shlex
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from rankguard_launcher.commands import attempts, display, jobs, ranks
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Query
from rankguard_launcher.model.text import Refusal

_LISTED = 10
_REFRESH, _RATE_OVER = 1.0, 10  # seconds, and looks
Look = tuple[float, dict[tuple[int, str], int]]  # its time, and a count for each rank and source


def status(state_dir: str, wanted: str | None, everything: bool, as_json: bool) -> None:
    found = list(jobs.matching(state_dir, wanted, math.inf if everything else _LISTED))
    problems = [record for _, record in found if isinstance(record, str)]
    readable = [record for _, record in found if not isinstance(record, str)]
    if wanted and not readable:
        raise jobs.not_found(state_dir, wanted, problems)
    listed = [
        record
        for number, record in enumerate(readable)
        if everything or number < _LISTED or record["status"] == "RUNNING"
    ]
    with ThreadPoolExecutor(256) as pool:  # each job that hangs costs a timeout
        statuses = pool.map(lambda record: jobs.status_of(state_dir, record), listed)
        listed = [record | {"status": word} for record, word in zip(listed, statuses, strict=True)]
    live, view = next((record for record in listed if record["status"] == "RUNNING"), None), None
    try:
        view = live and jobs.ask(state_dir, live, Query(stacks=False)) | {"id": live["id"]}
    except Refusal as refusal:
        problems.append(str(refusal))
    if as_json:
        display.show_json({"jobs": listed, "live": view, "problems": problems})
        return
    if listed:
        scheduler = "SCHEDULER" if any(map(_is_of_another_scheduler, listed)) else "SLURM"
        titles = "JOB", scheduler, "STATUS", "CODE", "RANKS", "TIME", "COMMAND"
        display.table([titles, *map(_row, listed)])
    elif not problems:
        display.show(f"no jobs in {state_dir}")
    if listed and listed[0]["status"] == "GONE":
        display.show(f"{listed[0]['id']} is gone. {jobs.why_gone(listed[0])}")
    for problem in problems:
        display.show(problem)
    if live and view:
        display.show()
        ranks.show(view)
        attempts.show_briefly(live, view)


def watch(state_dir: str, wanted: str | None, as_json: bool) -> None:
    """On a terminal each table replaces the last."""
    record, past = jobs.find(state_dir, wanted, live=True), deque[Look](maxlen=_RATE_OVER)
    while (word := jobs.status_of(state_dir, record)) not in jobs.OVER:
        try:
            view = jobs.ask(state_dir, record, Query(stacks=False)) | {"id": record["id"]}
        except Refusal as refusal:
            click.echo(text.prefixed(str(refusal)), err=True, nl=False)
        else:
            _add_rates(view, past)
            if as_json:
                display.show_json(view)
            else:
                click.clear()
                ranks.show(view)
                attempts.show_briefly(record, view)
                display.show()
        time.sleep(_REFRESH)
        record = jobs.find(state_dir, record["id"])
    if as_json:
        display.show_json({"id": record["id"], "stage": word})
    else:
        display.show(f"{record['id']} has ended: {word}")


def _add_rates(view: dict[str, Any], past: deque[Look]) -> None:
    """Of the program's own steps if it counts them, and otherwise of whatever is its progress."""
    counts = {}
    for rank in view["ranks"]:
        has_steps = rank.get("step") is not None
        key = rank["rank"], "steps" if has_steps else view.get("progress", "")
        if (count := rank.get("step" if has_steps else "count")) is not None:
            counts[key], rank["rate"] = count, None
            at, before = next(((at, old[key]) for at, old in past if key in old), (0, None))
            if before is not None and before <= count:
                rank["rate"] = (count - before) / (time.monotonic() - at)
    past.append((time.monotonic(), counts))


def _is_of_another_scheduler(record: jobs.Record) -> bool:
    return bool(record.get("scheduler_job") and not record.get("slurm_job"))


def _row(record: jobs.Record) -> tuple[object, ...]:
    command = shlex.join(record.get("command", []))
    return (
        record["id"],
        record.get("slurm_job") or record.get("scheduler_job"),
        *(record.get(field) for field in ("status", "exit_code", "ranks")),
        None if record["status"] == "GONE" else text.duration(jobs.age(record)),
        command if len(command) <= 50 else command[:47] + "...",
    )
