"""The state folder: each job's record, its trace and stacks, and, while it runs, its ticket."""

import json
import os
import re
import time
from typing import Any

from rankguard_launcher.model import masking
from rankguard_launcher.system import files

FORMAT = 1
KEPT = 1000
LAUNCHES = "launches"  # the folder of the tickets by which ranks find rank 0
RECORD, TICKET, TRACE, STACKS, TRACKERS = ".json", ".ticket", ".trace", ".stacks.txt", ".trackers"
FLIGHT = ".flight"  # a folder
WANDB = ".wandb-runs"
HOOK = ".on-exit"  # whoever makes this file runs the hook


class NotARecord(ValueError):
    """The file is some other JSON document, and not even a damaged record."""


def new_id(started: float) -> str:
    """Ids sort by time."""
    moment = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started))
    return f"{moment}-{int(started % 1 * 1000):03}{os.urandom(3).hex()}"


def is_id(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{8}-[0-9]{6}-[0-9]{3}[0-9a-f]{6}", name))


def path(state_dir: str, job_id: str, suffix: str) -> str:
    return os.path.join(state_dir, "jobs", job_id + suffix)


def prepare(state_dir: str, folder: str = "jobs") -> str:
    os.makedirs(os.path.join(state_dir, folder), mode=0o700, exist_ok=True)
    return os.path.join(state_dir, folder)


def destination(target: str) -> files.Destination:
    return files.Destination(target, is_record)


def save(target: files.Destination, document: dict[str, Any]) -> None:
    target.write(json.dumps(document, indent=1) + "\n", is_last=bool(document["finished_at"]))


def is_record(contents: bytes, job_id: str | None = None) -> bool:
    """Whether some release of ours wrote this, for the given job or for any."""
    try:
        document = json.loads(contents)
    except (ValueError, RecursionError):
        return False
    if not isinstance(document, dict):
        return False
    has_fields = {"format", "status", "started_at", "phases", "seconds"} <= document.keys()
    # An heir that cannot read the hub's record writes one with no id.
    return has_fields and job_id in (None, document.get("id", job_id))


def load(source: str) -> dict[str, Any]:
    """Raises OSError, or ValueError with the reason."""
    from rankguard_launcher.sinks import shape

    try:
        document = json.loads(files.read(source))
    except (ValueError, RecursionError):
        raise ValueError("it is truncated, or not JSON") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"it has format {version}, which needs a newer rankguard")
    if version != FORMAT:
        is_damaged = isinstance(document, dict) and {"phases", "seconds"} <= document.keys()
        raise (ValueError if is_damaged else NotARecord)("it is not a rankguard record")
    if field := shape.bad_field(document):
        raise ValueError(f"its field {field} is missing or malformed")
    _mask(document)
    return document  # type: ignore[no-any-return]


def _mask(record: dict[str, Any]) -> None:
    """An earlier release wrote the command as it was."""
    command = record.get("command", [])
    if (masked := masking.command(command)) != command:
        secrets, record["command"] = masking.Secrets(command, {}), masked
        firsts = [holder.get("cause") for holder in (record, *record.get("attempts", ()))]
        for cause in filter(None, (*firsts, *record.get("later_causes", ()))):
            cause |= {
                key: secrets.hide(cause[key]) for key in ("message", "detail") if key in cause
            }


def names(state_dir: str) -> list[str]:
    """All that the folder of records holds, ours or not."""
    try:
        return os.listdir(os.path.join(state_dir, "jobs"))
    except FileNotFoundError:
        return []


def ids(state_dir: str, suffix: str = RECORD) -> list[str]:
    return ids_among(names(state_dir), suffix)


def ids_among(listed: list[str], suffix: str = RECORD) -> list[str]:
    """Oldest first."""
    return sorted(name.removesuffix(suffix) for name in listed if name.endswith(suffix))
