"""The ending of a job's W&B runs. It is a process of its own, so no supervisor imports wandb."""

import contextlib
import json
import os
from typing import Any

from rankguard_launcher.model import text
from rankguard_launcher.sinks.timeline import epoch_of
from rankguard_launcher.system import python, short_command
from rankguard_launcher.system.runtime import Runtime

TIMEOUT = 120.0
_ATTEMPTS_TOLD, _LONGEST_TEXT = 30, 300  # all of it must fit one argument


def is_installed() -> bool:
    from importlib.util import find_spec

    spec = find_spec("wandb")
    return bool(spec and spec.origin)  # W&B's folder of runs would pass for a namespace package


def variables(job: dict[str, Any]) -> dict[str, str]:
    """The file in which the start-up hook's _rankguard_wandb.py is to note runs."""
    return {"_RANKGUARD_WANDB": job["wandb"]} if job["wandb"] else {}


async def end(runtime: Runtime, record: dict[str, Any], job: dict[str, Any]) -> None:
    answer = await short_command.run(runtime, _command(record, job), os.environ, TIMEOUT)
    if words := _complaint(*answer):
        runtime.say(words)


def end_with_no_loop(record: dict[str, Any], job: dict[str, Any]) -> str:
    """Returns what is to be said of it."""
    import subprocess  # every hub loads this module

    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True}
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(_command(record, job), timeout=TIMEOUT, **streams)
        return _complaint(done.returncode, done.stdout.decode(errors="replace").strip())
    return _complaint(None, "")


def _command(record: dict[str, Any], job: dict[str, Any]) -> list[str]:
    attempts = [*enumerate(record["attempts"][: job["attempt"] - 1], 1), (job["attempt"], record)]
    ending = {
        "job": job["id"],
        "notes": job["wandb"],
        "attempt": job["attempt"],
        "shutdown_at": epoch_of(record["finished_at"]) - record["seconds"].get("shutdown", 0),
        "endings": {number: _facts(attempt) for number, attempt in attempts[-_ATTEMPTS_TOLD:]},
    }
    return python.command("rankguard_launcher.sinks.wandb_runs", json.dumps(ending))


def _facts(attempt: dict[str, Any]) -> dict[str, Any]:
    cause = attempt.get("cause") or {}
    facts = {name: attempt[name] for name in ("status", "exit_code", "finished_at")}
    facts |= {f"cause_{name}": cause.get(name) for name in ("kind", "rank", "host")}
    return facts | {"cause_message": cause["message"][:_LONGEST_TEXT] if cause else None}


def _complaint(status: int | None, output: str) -> str:
    if status == 0:
        return ""
    late = f"it was not done after {text.duration(TIMEOUT)}"
    why = late if status is None else output.rpartition("\n")[2]
    return f"cannot end the W&B run: {why or f'its process ended with {status}'}"
