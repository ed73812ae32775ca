"""For `rankguard report`: how each attempt of a job ended, and what it cost."""

import textwrap
from typing import Any

from rankguard_launcher.commands import display
from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.model import hardware, text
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
        elif number < len(attempts) and facts["time lost"]:
            facts["time lost"] = f"{facts['time lost']}, including the restart"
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
