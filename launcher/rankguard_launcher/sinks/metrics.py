"""--metrics: the job's state in Prometheus's text format. See docs/record.md."""

import contextlib
import os
import re
import shlex
import time
from collections.abc import Callable
from typing import Any

from rankguard_launcher.model import text
from rankguard_launcher.sinks import store
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.worker import Worker

_INTERVAL, _WRITE_WAIT = 2.0, 5.0
_LONGEST_LABEL = 200
_STATES = ("RUNNING", "FINISHED", "FAILED", "KILLED")
_HELP = {
    "job_info": "What the job runs, and where.",
    "state": "1 for the state that the job is in.",
    "step": "The highest step that this attempt has given to should_stop().",
    "progress_age_seconds": "Time since this attempt's latest progress, or its start.",
    "restarts_total": "Attempts after the first.",
    "exit_code": "The job's exit code, with its first cause.",
    "updated_timestamp_seconds": "When this file was written.",
}


class Metrics:
    def __init__(self, runtime: Runtime, path: str, fields: dict[str, Any]) -> None:
        """`fields` are the record's, which change as the job goes."""
        self._runtime, self._loop, self._path, self._fields = runtime, runtime.loop, path, fields
        self._worker = Worker(self._loop)
        self._worker.on_idle = self._warn
        self._problem, self._warned = "", False
        self._is_ticking = False

    def begin(self, restarts: int, span: Callable[[], tuple[float, float] | None]) -> None:
        """An attempt. `span` gives the times of its first and latest progress."""
        self._restarts, self._span, self._began = restarts, span, self._loop.now
        self._step: int | None = None
        if not self._is_ticking:
            self._is_ticking = True
            self._tick()

    def hear(self, step: int) -> None:
        self._step = step if self._step is None else max(step, self._step)

    async def finish(self) -> None:
        self._worker.do(self._writer())
        if not await self._worker.finish(_WRITE_WAIT):
            self._problem = "the file system does not answer"
            self._warn()

    def _tick(self) -> None:
        if self._fields["status"] == "RUNNING":
            if not self._worker.backlog:
                self._worker.do(self._writer())
            self._loop.later(_INTERVAL, self._tick)

    def _writer(self) -> Callable[[], None]:
        age = self._loop.now - (self._span() or [self._began])[-1]
        contents = _render(self._fields, self._restarts, self._step, round(age, 3))

        def write() -> None:
            self._problem = _save(self._path, contents) or self._problem

        return write

    def _warn(self) -> None:
        if self._problem and not self._warned:
            self._warned = True
            self._runtime.say(f"cannot write --metrics {self._path}: {self._problem}")


def finish_without_hub(job: dict[str, Any], record: dict[str, Any]) -> None:
    """Only the hub knew the step, so that stays as the hub last wrote it."""
    path, found = job["metrics"], None
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8") as file:
                found = re.search(rf'\nrankguard_step{{job_id="{job["id"]}"}} (\d+)', file.read())
    record = {"id": job["id"], "host": job["host"]} | record
    _save(path, _render(record, job["attempt"] - 1, int(found[1]) if found else None, None))


def _render(record: dict[str, Any], restarts: int, step: int | None, age: float | None) -> str:
    lines = []

    def add(name: str, *samples: tuple[dict[str, Any], float | None]) -> None:
        kind = "counter" if name.endswith("_total") else "gauge"
        lines.extend([f"# HELP rankguard_{name} {_HELP[name]}", f"# TYPE rankguard_{name} {kind}"])
        for labels, value in samples:
            if value is not None:
                pairs = {"job_id": record["id"], **labels}.items()
                inner = ",".join(f'{k}="{_escaped(v)}"' for k, v in pairs if v is not None)
                lines.append(f"rankguard_{name}{{{inner}}} {value}")

    status, cause = record["status"], record.get("cause") or {}
    about = {name: record.get(name) for name in ("host", "slurm_job")}
    why = {f"cause_{name}": cause.get(name) for name in ("kind", "rank", "host", "message")}
    add("job_info", (about | {"command": shlex.join(record.get("command", ()))}, 1))
    add("state", *(({"state": state.lower()}, int(state == status)) for state in _STATES))
    add("step", ({}, step))
    add("progress_age_seconds", ({}, age if status == "RUNNING" else None))
    add("restarts_total", ({}, restarts))
    add("exit_code", (why, record["exit_code"]))
    add("updated_timestamp_seconds", ({}, round(time.time(), 3)))
    return "\n".join(lines) + "\n"


def _escaped(value: object) -> str:
    words = str(value)[:_LONGEST_LABEL].split("\n")
    return r"\n".join(re.sub(r'["\\]', r"\\\g<0>", text.printable(line)) for line in words)


def _save(path: str, contents: str) -> str:
    """Returns what went wrong."""
    if os.path.exists(path) and not os.path.isfile(path):
        return "it is not a file"
    try:
        os.makedirs(os.path.dirname(path := os.path.realpath(path)), exist_ok=True)
        store.replace(path, contents)
    except OSError as error:
        return error.strerror or str(error)
    return ""
