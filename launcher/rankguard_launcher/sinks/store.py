"""The state folder: each job's record, its trace and stacks, and, while it runs, its ticket."""

import contextlib
import json
import os
import time
from typing import Any

FORMAT = 1
KEPT = 1000
_ABANDONED_AFTER = 90 * 86400  # a ticket this old is not of a running job
RECORD, TICKET, TRACE, STACKS, TRACKERS = ".json", ".ticket", ".trace", ".stacks.txt", ".trackers"
FLIGHT = ".flight"  # a folder
WANDB = ".wandb-runs"
HOOK = ".on-exit"  # whoever makes this file runs the hook


def new_id(started: float) -> str:
    """Ids sort by time."""
    moment = time.strftime("%Y%m%d-%H%M%S", time.gmtime(started))
    return f"{moment}-{int(started % 1 * 1000):03}{os.urandom(3).hex()}"


def path(state_dir: str, job_id: str, suffix: str) -> str:
    return os.path.join(state_dir, "jobs", job_id + suffix)


def prepare(state_dir: str, folder: str = "jobs") -> str:
    os.makedirs(os.path.join(state_dir, folder), mode=0o700, exist_ok=True)
    return os.path.join(state_dir, folder)


def save(target: str, document: dict[str, Any]) -> None:
    text = json.dumps(document, indent=1) + "\n"
    if os.path.exists(target) and not os.path.isfile(target):  # such as /dev/stdout
        if document["finished_at"] or os.path.isdir(target):
            with open(target, "a") as stream:
                stream.write(text)
        return
    target = os.path.realpath(target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    replace(target, text)


def replace(target: str, text: str) -> None:
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
        os.replace(draft, target)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def load(source: str) -> dict[str, Any]:
    """Raises OSError, or ValueError with the reason."""
    from rankguard_launcher.sinks import shape

    if os.path.exists(source) and not os.path.isfile(source):  # a pipe would block
        raise ValueError("it is not a file")
    with open(source, "rb") as file:
        try:
            document = json.load(file)
        except (ValueError, RecursionError):
            raise ValueError("it is truncated, or not JSON") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"it has format {version}, which needs a newer rankguard")
    if version != FORMAT:
        raise ValueError("it is not a rankguard record")
    if field := shape.bad_field(document):
        raise ValueError(f"its field {field} is missing or malformed")
    return document  # type: ignore[no-any-return]


def ids(state_dir: str, suffix: str = RECORD) -> list[str]:
    """Oldest first."""
    try:
        names = os.listdir(os.path.join(state_dir, "jobs"))
    except FileNotFoundError:
        return []
    return sorted(name.removesuffix(suffix) for name in names if name.endswith(suffix))


def prune(state_dir: str) -> None:
    for job_id in ids(state_dir)[:-KEPT]:
        with contextlib.suppress(OSError):
            if time.time() - os.stat(path(state_dir, job_id, TICKET)).st_mtime < _ABANDONED_AFTER:
                continue
        with contextlib.suppress(OSError):
            for dump in os.scandir(folder := path(state_dir, job_id, FLIGHT)):
                os.unlink(dump)
            os.rmdir(folder)
        for suffix in (TICKET, TRACE, STACKS, TRACKERS, WANDB, HOOK, RECORD):
            with contextlib.suppress(OSError):
                os.unlink(path(state_dir, job_id, suffix))
