"""The ending of a job's W&B runs. It is a process of its own, so the hub never imports wandb."""

import json
import os
from importlib.util import find_spec
from typing import Any

from rankguard_launcher.drivers.hub.plugin import HubPlugin, Json
from rankguard_launcher.model import codes, text
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sinks import store
from rankguard_launcher.sinks.timeline import epoch_of
from rankguard_launcher.system import python, short_command
from rankguard_launcher.system.runtime import Runtime

TIMEOUT = 120.0
_ATTEMPTS_TOLD, _LONGEST_TEXT = 30, 300  # all of it must fit one argument


class Wandb(HubPlugin):
    @staticmethod
    def check(settings: Settings) -> None:
        spec = find_spec("wandb")
        if not (spec and spec.origin):  # W&B's folder of runs would pass for a namespace package
            problem = "--wandb needs Weights & Biases: pip install wandb"
            raise text.Refusal(problem, codes.CANNOT_START)
        if not settings.state_dir:
            raise text.Refusal("--wandb finds the job's runs through --state-dir, which is off")

    async def prepare(self) -> None:
        """The start-up hook's _rankguard_wandb.py notes each run in this file."""
        path = self.hub.record.path(store.WANDB)
        self.note, self.variables = {"runs": path}, {"_RANKGUARD_WANDB": path}

    @staticmethod
    async def end(runtime: Runtime, note: Json, job: Json, record: Json) -> Json:
        argv = _command(note["runs"], record, job)
        if words := _complaint(*await short_command.run(runtime, argv, os.environ, TIMEOUT)):
            runtime.say(words)
        return {}


def _command(runs: str, record: Json, job: Json) -> list[str]:
    attempts = [*enumerate(record["attempts"][: job["attempt"] - 1], 1), (job["attempt"], record)]
    ending = {
        "job": job["id"],
        "notes": runs,
        "attempt": job["attempt"],
        "shutdown_at": epoch_of(record["finished_at"]) - record["seconds"].get("shutdown", 0),
        "endings": {number: _facts(attempt) for number, attempt in attempts[-_ATTEMPTS_TOLD:]},
    }
    return python.command("rankguard_launcher.features.wandb.runs", json.dumps(ending))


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
