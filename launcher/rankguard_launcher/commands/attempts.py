"""For `rankguard report`: what a job's attempts cost, and which hosts end them."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from rankguard_launcher.commands import display
from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.model import hardware, text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.sinks.summary import headline
from rankguard_launcher.sinks.timeline import epoch_of

_CAUSES_SHOWN = 5


def headline_of(cause: Record | None) -> str:
    if not cause:
        return "no cause is recorded"
    return headline(Cause(cause["kind"], 0, cause["message"], cause["rank"], cause["host"]))


def show(record: Record) -> None:
    """A record of an earlier release does not say when there was progress."""
    attempts = record.get("attempts", [])
    is_timed = attempts and all("first_progress_at" in attempt for attempt in attempts)
    is_running = record["status"] == "RUNNING"
    for number, attempt in enumerate(attempts if len(attempts) + is_running > 1 else (), 1):
        how = headline_of(attempt["cause"]) if attempt["cause"] else "finished"
        display.show(f"\nattempt {number}, exit code {attempt['exit_code']}: {how}")
        facts = {
            "hosts": textwrap.shorten(", ".join(attempt.get("hosts", [])), 200),
            "excluded": ", ".join(attempt.get("excluded", [])),
            "start": "warm" if attempt.get("warm") else _cold(attempt),
            "hardware": attempt.get("gpus_are_well") and hardware.NO_FAULT,
            "moved aside": ", ".join(attempt.get("moved_aside", [])),
            "time lost": is_timed
            and attempt["cause"]
            and text.duration(time_lost(record, number - 1)),
        }
        if is_running and number == len(attempts) and facts["time lost"]:
            facts["time lost"] = f"{facts['time lost']}, and the time that the restart takes"
        for name, fact in facts.items():
            if fact:
                display.show(f"  {name}: {fact}")
    if is_running and attempts:
        display.show(f"\n{current(record)}")
    if is_timed and (spans := list(filter(None, map(progress_of, attempts)))):
        wall = epoch_of(attempts[-1]["finished_at"]) - epoch_of(record["started_at"])
        spent = sum(last - first for first, last in spans)
        share = f"{spent / max(wall, 0.001):.0%}"
        which = "in the attempts that have ended, " * is_running
        display.show(
            f"\n{which}progress for {text.duration(spent)} of {text.duration(wall)}: {share}"
        )


def current(record: Record) -> str:
    """Of a job that runs, and has had a failure."""
    number, excluded = record.get("attempt", 1), ", ".join(record.get("excluded", []))
    if number <= len(record["attempts"]):
        return f"attempt {len(record['attempts']) + 1} has yet to begin"
    return f"attempt {number} is running" + (f", without {excluded}" if excluded else "")


def show_briefly(record: Record, view: dict[str, Any]) -> None:
    """For `status`."""
    if attempts := record.get("attempts"):
        display.show(current(record))
        for number, attempt in list(enumerate(attempts, 1))[-_CAUSES_SHOWN:]:
            display.show(f"  attempt {number}: {headline_of(attempt['cause'])}")
    for event in record.get("hardware", [])[-_CAUSES_SHOWN:]:
        display.show(f"hardware: {event['device']} on {event['host']} {event['what']}")
    for host, why in view.get("excluded", {}).items():
        display.show(f"  excluded: {host} {why}")
    if spares := view.get("spares"):
        display.show(f"waiting as spares: {text.some(spares)}")


def _cold(attempt: Record) -> str:
    return f"cold ({attempt['cold_because']})" if attempt.get("cold_because") else ""


def progress_of(attempt: Record) -> tuple[float, float] | None:
    """With --checkpoint-dir, what a failed attempt did after its last whole checkpoint is lost."""
    first, last = attempt.get("first_progress_at"), attempt.get("last_progress_at")
    if not (first and last and (saved := attempt.get("saved_at", last))):
        return None
    return epoch_of(first), max(epoch_of(first), min(epoch_of(last), epoch_of(saved)))


def time_lost(record: Record, index: int) -> float:
    """From its last progress to the next attempt's first. One with none is lost whole."""
    attempt, *later = record["attempts"][index:]
    began = epoch_of(attempt.get("started_at", record["started_at"]))
    ended = epoch_of(
        later[0].get("started_at", attempt["finished_at"]) if later else attempt["finished_at"]
    )
    following = progress_of(later[0]) if later else None
    return (following or (ended,))[0] - (progress_of(attempt) or (began, began))[1]


def by_host(records: Iterable[Record]) -> list[dict[str, Any]]:
    """The hosts that have been a first cause or had a hardware fault, the worst first."""
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    used: Counter[str] = Counter()
    latest: dict[str, str] = {}
    for record in records:
        faulty = set()  # the attempts in which hardware failed, whichever rank then failed first
        for event in record.get("hardware", []):
            if event["kind"] in (hardware.FAULT, hardware.PASSING):
                host, what = event["host"], f"{event['device']} {event['what']}"
                faults[host][what] += 1
                latest[host] = max(latest.get(host, ""), event["at"])
                faulty.add((event["attempt"], host))
        struck = defaultdict(set)  # an error that has followed its rank is no host's fault
        for cause in filter(None, (attempt["cause"] for attempt in record.get("attempts", []))):
            struck[_error(cause)].add(cause["host"])
        for number, attempt in enumerate(record.get("attempts", []), 1):
            cause = attempt["cause"] or {}
            host = cause.get("host") if cause.get("kind") not in (v.SIGNAL, v.NOTICE) else None
            if (number, host) not in faulty and hardware.says_fault(cause.get("message", "")):
                host = None
            used.update({*attempt.get("hosts", []), *filter(None, [host])})
            if host and not (_error(cause) and len(struck[_error(cause)]) > 1):
                kinds[host][cause["kind"]] += 1
                latest[host] = max(latest.get(host, ""), attempt["finished_at"])
    hosts = sorted({*kinds, *faults}, key=lambda h: (-faults[h].total(), -kinds[h].total(), h))
    return [
        {"host": host, "first_causes": kinds[host].total(), "attempts": used[host]}
        | {"kinds": dict(kinds[host].most_common()), "latest": latest[host]}
        | {"hardware": dict(faults[host].most_common())}
        for host in hosts
    ]


def _error(cause: Record) -> object:
    return v.error_of(cause["kind"], cause["rank"], cause["message"])


def show_hosts(rows: list[dict[str, Any]]) -> None:
    if not rows:
        display.show("in the records that are kept, no job failed because of a host")
        return
    table: list[tuple[object, ...]] = [("HOST", "FAILED FIRST", "OF ATTEMPTS", "LATEST", "KINDS")]
    for row in rows:
        kinds = ", ".join(f"{count} {kind}" for kind, count in row["kinds"].items())
        table.append((row["host"], row["first_causes"], row["attempts"], row["latest"], kinds))
    display.table(table)
    for row in rows:
        for what, count in row["hardware"].items():
            display.show(f"hardware fault on {row['host']}: {what}, {text.count(count, 'time')}")
