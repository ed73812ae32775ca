"""`rankguard report`: how a job ended and why, and where its time went."""

import os
import shlex
from collections import defaultdict

from rankguard_launcher.commands import attempts, display, jobs
from rankguard_launcher.commands.ranks import slow_rank
from rankguard_launcher.model import hardware, text
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store, trace
from rankguard_launcher.sinks.timeline import epoch_of

_BAR, _STRETCHES = 30, 20
_PHASES = {"other": "running"}  # the time outside the phases that the program has named


def report(record: jobs.Record, status: str) -> None:
    scheduler = record.get("scheduler") or "Slurm"
    facts = {
        "job": record.get("id"),
        "status": status,
        "exit code": record.get("exit_code"),
        "command": shlex.join(record.get("command", [])) or None,
        "ranks": record.get("ranks"),
        f"{scheduler} job": record.get("scheduler_job") or record.get("slurm_job"),
        "MLflow run": record.get("mlflow_run"),
        "started": record["started_at"],
        "finished": record.get("finished_at"),
        "stacks": record.get("stacks"),
        "flight recorder": record.get("flight_recorder"),
        "logs": record.get("log_dir"),
        "slow": "; ".join(map(slow_rank, record.get("slow_ranks", []))) or None,
        "adapter problems": "; ".join(record.get("adapter_problems", {}).values()) or None,
        "left out": "; ".join(map(": ".join, record.get("left_out", {}).items())) or None,
        "no restart": record.get("no_restart"),
        "left running": ", ".join(record.get("left_running", [])) or None,
    }
    display.table([fact for fact in facts.items() if fact[1] is not None])
    if status == "GONE":
        display.show(f"\n{jobs.why_gone(record)}")
    attempts.show(record)
    if cause := record.get("cause"):
        display.show(f"\n{attempts.headline_of(cause)}")
        for line in cause.get("detail", "").splitlines():
            display.show(f"  {line}")
        for later in record.get("later_causes", []):
            display.show(f"then {attempts.headline_of(later)}")
        if cause.get("hint"):
            display.show(cause["hint"])
    _hardware(record)
    _time_in_mpi(record.get("time_in_mpi", []))
    _timeline(record)


def show_trace(state_dir: str, record: jobs.Record, as_json: bool) -> None:
    job = str(record.get("id"))
    try:
        document = trace.load(store.path(state_dir, os.path.basename(job), store.TRACE))
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise Refusal(f"cannot read the trace of job {job} in {state_dir}: {why}", 1) from None
    if as_json:
        display.show_json(document)
        return
    for line in trace.lines(document):
        display.show(line)


def _hardware(record: jobs.Record) -> None:
    if events := record.get("hardware"):
        names = "at", "attempt", "host", "device", "what"
        rows = [[event[name] for name in names] for event in events[-_STRETCHES:]]
        display.show()
        display.table([("AT", "ATTEMPT", "HOST", "DEVICE", "WHAT IT REPORTED"), *rows])
    elif [attempt.get("gpus_are_well") for attempt in record.get("attempts", [])] == [True]:
        display.show(hardware.NO_FAULT)


def _time_in_mpi(shares: list[float | None]) -> None:
    """The least first, since the others wait for those ranks."""
    by_percent = defaultdict(list)
    for rank, share in enumerate(shares):
        if share is not None:
            by_percent[round(100 * share)].append(rank)
    if by_percent:
        rows = [
            (text.ranges(ranks), f"{percent}%") for percent, ranks in sorted(by_percent.items())
        ]
        display.show()
        display.table([("RANKS", "TIME IN MPI"), *rows])


def _timeline(record: jobs.Record) -> None:
    # After a lost hub, another host's clock closes the record, and may be behind.
    seconds = {name: max(spent, 0) for name, spent in record["seconds"].items()}
    total = sum(seconds.values()) or 1
    display.show()
    display.table(
        [
            (
                _PHASES.get(name, name),
                text.duration(spent),
                f"{spent / total:4.0%}",
                "#" * round(spent / total * _BAR),
            )
            for name, spent in seconds.items()
        ]
    )
    start, rows = epoch_of(record["started_at"]), []
    for phase in record["phases"][-_STRETCHES:]:
        began, end = epoch_of(phase["started_at"]), phase["finished_at"]
        lasted = text.duration(epoch_of(end) - began) if end else "open"
        rows.append((f"+{text.duration(began - start)}", lasted, phase["name"]))
    if rows:
        earlier = len(record["phases"]) - len(rows) + record.get("phases_omitted", 0)
        display.show(f"\nafter {earlier} earlier phases:" if earlier else "")
        display.table([("AT", "FOR", "PHASE"), *rows])
