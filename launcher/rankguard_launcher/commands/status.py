"""`rankguard status`: the latest jobs, and the ranks of one that runs."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankguard_launcher.commands import display, jobs
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Query
from rankguard_launcher.model.text import Refusal

_LISTED, _MAX_ROWS, _HOSTS_SHOWN = 10, 20, 8
Rank = dict[str, Any]


def status(state_dir: str, wanted: str | None, everything: bool, as_json: bool) -> None:
    found = list(jobs.matching(state_dir, wanted))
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
        display.table(
            [("JOB", "SLURM", "STATUS", "CODE", "RANKS", "TIME", "COMMAND"), *map(_row, listed)]
        )
    elif not problems:
        display.show(f"no jobs in {state_dir}")
    for problem in problems:
        display.show(problem)
    if view:
        display.show(f"\n{view['id']} is {view['stage']}")
        show_ranks(view["ranks"])


def _row(record: jobs.Record) -> tuple[object, ...]:
    command = shlex.join(record.get("command", []))
    return (
        *(record.get(field) for field in ("id", "slurm_job", "status", "exit_code", "ranks")),
        None if record["status"] == "GONE" else text.duration(jobs.age(record)),
        command if len(command) <= 50 else command[:47] + "...",
    )


def _state(rank: Rank) -> str:
    if not rank["answered"]:
        return "no answer"
    return "stopped" if rank["stopped"] else "running" if rank["running"] else "not running"


def show_ranks(ranks: list[Rank]) -> None:
    """Ranks in the same state fold into one row; by host and by step too, while that fits."""
    few_hosts = len({rank["host"] for rank in ranks}) <= _HOSTS_SHOWN
    groups: dict[tuple[Any, ...], list[Rank]] = defaultdict(list)
    for by_host, by_step in itertools.product((few_hosts, False), (True, False)):
        groups.clear()
        for rank in ranks:
            key = (
                _state(rank),
                rank.get("phase"),
                by_host and rank["host"],
                by_step and rank.get("step"),
            )
            groups[key].append(rank)
        if len(groups) <= _MAX_ROWS:
            break
    rows: list[tuple[object, ...]] = [
        ("RANKS", "HOST", "STATE", "PHASE", "STEP", "QUIET", "CPU", "MEMORY")
    ]
    for (state, phase, _, _), members in list(groups.items())[:_MAX_ROWS]:
        hosts = list(dict.fromkeys(rank["host"] for rank in members))
        rows.append(
            (
                text.ranges(rank["rank"] for rank in members),
                ",".join(hosts) if len(hosts) <= 2 else f"{len(hosts)} hosts",
                state,
                phase and phase[:30],
                _span(members, "step", str),
                _span(members, "quiet_for", lambda seconds: f"{seconds:.0f}", " s"),
                _span(members, "cpu_percent", lambda percent: f"{percent:.0f}", "%"),
                _span(members, "memory_bytes", lambda size: str(size >> 20), " MiB"),
            )
        )
    display.table(rows)
    if len(groups) > _MAX_ROWS:
        display.show(f"and {len(groups) - _MAX_ROWS} more groups; --json has every rank")


def _span(ranks: list[Rank], fact: str, spell: Callable[[Any], str], unit: str = "") -> str | None:
    values = [rank[fact] for rank in ranks if rank.get(fact) is not None]
    return (
        "-".join(dict.fromkeys(map(spell, (min(values), max(values))))) + unit if values else None
    )
