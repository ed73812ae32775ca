"""`rankguard report --html`: one job as one page, which has no script and needs no other file."""

import shlex
from importlib import resources

from rankguard_launcher.commands import jobs
from rankguard_launcher.commands.attempts import headline_of
from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.commands.page import hang, hosts
from rankguard_launcher.commands.page.markup import Html, folded, join, tag
from rankguard_launcher.commands.page.timeline import Timeline, duration
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.system import files

_BEGINNING = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="rankguard">
"""
_HEAD = """\
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
_STATES = {"FINISHED": "progress", "RUNNING": "running", "KILLED": "stopped"}


def write(path: str, record: Record, status: str) -> None:
    file = files.Destination(path, lambda old: old.startswith(_BEGINNING.encode()), True)
    try:
        file.write(render(record, status), is_last=True)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror or error}", 1) from None


def render(record: Record, status: str) -> str:
    timeline = Timeline(record, status)
    style = resources.files(__name__).joinpath("style.css").read_text()
    body = tag(
        "main",
        _heading(record, status, timeline),
        timeline.attempts(),
        timeline.where_the_time_went(),
        hosts.hosts_and_ranks(record),
        hang.waits(record),
        hang.stacks(record),
    )
    title = tag("title", f"{status}: job {record.get('id', '')}")
    return _BEGINNING + _HEAD + join([title, tag("style", Html(style)), body]) + "\n</html>\n"


def _heading(record: Record, status: str, timeline: Timeline) -> Html:
    facts = {
        "Exit code": record.get("exit_code"),
        "Time": None if status == "GONE" else duration(jobs.age(record)),
        "Making progress": timeline.share_of_progress(),
        "Attempts": max(record.get("attempt", 1), len(record.get("attempts", []))),
        "Ranks": record.get("ranks") and f"{record['ranks']:,}",
        "Hosts in use": f"{len(record['placement']):,}" if record.get("placement") else None,
        f"{record.get('scheduler') or 'Slurm'} job": record.get("scheduler_job")
        or record.get("slurm_job"),
    }
    known = ((name, value) for name, value in facts.items() if value is not None)
    return tag(
        "header",
        tag("h1", tag(f"span.badge.{_STATES.get(status, 'failed')}", status), record.get("id")),
        tag("p.command", tag("code", shlex.join(record.get("command", [])))),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in known)),
        _cause(record, status),
    )


def _cause(record: Record, status: str) -> Html | None:
    cause, notes = record.get("cause"), []
    if status == "GONE":
        notes.append(jobs.why_gone(record))
    if why := record.get("no_restart"):
        notes.append(f"There was no further restart: {why}")
    if left := record.get("left_running"):
        notes.append(f"Still running at the end: {', '.join(left)}")
    if not cause:
        return tag("div.cause", *(tag("p", note) for note in notes)) if notes else None
    later = [tag("li", headline_of(one)) for one in record.get("later_causes", [])]
    return tag(
        "div.cause",
        tag("p", tag("strong", headline_of(cause))),
        *(tag("p", note) for note in filter(None, [cause.get("hint"), *notes])),
        folded("Stacks or last lines of output", tag("pre", cause["detail"]))
        if "detail" in cause
        else "",
        folded(f"Failures that followed: {len(later)}", tag("ul", *later)) if later else None,
    )
