"""--metrics: the job's state in Prometheus's text format. See docs/trackers.md."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.drivers.hub.plugin import HubPlugin, Json
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.system import background, files
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.runtime import Runtime

_INTERVAL, _WRITE_WAIT = 2.0, 5.0
_LONGEST_LABEL = 200
_STATES = ("RUNNING", "FINISHED", "FAILED", "KILLED")
_HELP = {
    "job_info": "What the job runs, and where.",
    "state": "1 for the state that the job is in.",
    "step": "The highest step that this attempt has given to should_stop().",
    "progress_age_seconds": "Time since this attempt's latest progress, or its start.",
    "restarts_total": "Attempts after the first.",
    "hardware_events_total": "What GPUs and InfiniBand ports have reported, once for each attempt.",
    "exit_code": "The job's exit code, with its first cause.",
    "updated_timestamp_seconds": "When this file was written.",
}


class Metrics(HubPlugin):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._runtime, self._loop, self._fields = hub.runtime, hub.loop, hub.record.fields
        self.note, self._file = (
            {"path": hub.settings.metrics},
            _destination(hub.settings.metrics or ""),
        )
        self._background = Background(self._loop)
        self._background.on_idle = self._warn
        self._problem, self._warned = "", False
        self._is_ticking, self._began = False, self._loop.now
        self._step: int | None = None

    def attempt_begins(self) -> None:
        self._began, self._step = self._loop.now, None
        if not self._is_ticking:
            self._is_ticking = True
            self._tick()

    def hear(self, rank: int, event: p.Message) -> None:
        if isinstance(event, p.Progress) and event.step is not None:
            self._step = event.step if self._step is None else max(event.step, self._step)

    async def finish(self, job: Json, record: Json) -> Json:
        self._background.do(self._writer())
        if not await self._background.finish(_WRITE_WAIT):
            self._problem = "the file system does not answer"
            self._warn()
        return {}

    @staticmethod
    async def end(runtime: Runtime, note: Json, job: Json, record: Json) -> Json:
        with contextlib.suppress(OSError):
            chore = partial(_finish_without_hub, note["path"], job, record)
            await background.call(runtime.loop, chore, _WRITE_WAIT)
        return {}

    def _tick(self) -> None:
        if self._fields["status"] == "RUNNING" and not self.hub.record.is_closed:
            if not self._background.backlog:
                self._background.do(self._writer())
            self._loop.later(_INTERVAL, self._tick)

    def _writer(self) -> Callable[[], None]:
        age = self._loop.now - (self.hub.run.attempt.progress_span.span or [self._began])[-1]
        contents = _render(self._fields, self.hub.run.restarts, self._step, round(age, 3))
        is_last = self._fields["status"] != "RUNNING"

        def write() -> None:
            try:
                self._file.write(contents, is_last)
            except OSError as error:
                self._problem = error.strerror or str(error)

        return write

    def _warn(self) -> None:
        if self._problem and not self._warned:
            self._warned = True
            self._runtime.say(f"cannot write --metrics {self._file.path}: {self._problem}")


def _finish_without_hub(path: str, job: Json, record: Json) -> None:
    """Raises OSError. Only the hub knew the step, so that stays as the hub last wrote it."""
    step = None
    with contextlib.suppress(OSError):
        pattern = rf'\nrankguard_step{{job_id="{job["id"]}"}} (\d+)'
        if found := re.search(pattern.encode(), files.read(path)):
            step = int(found[1])
    record = {"id": job["id"], "host": job["host"]} | record
    _destination(path).write(_render(record, job["attempt"] - 1, step, None), is_last=True)


def _destination(path: str) -> files.Destination:
    def is_ours(contents: bytes) -> bool:
        starts = b"# HELP rankguard_", b"# TYPE rankguard_", b"rankguard_"
        return all(line.startswith(starts) for line in contents.splitlines())

    return files.Destination(path, is_ours, replaces_empty=True)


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
    add("job_info", (about | {"command": _program(record.get("command", []))}, 1))
    add("state", *(({"state": state.lower()}, int(state == status)) for state in _STATES))
    add("step", ({}, step))
    add("progress_age_seconds", ({}, age if status == "RUNNING" else None))
    add("restarts_total", ({}, restarts))
    names = "host", "device", "kind", "xid"
    events = Counter(tuple(map(event.get, names)) for event in record.get("hardware", ()))
    add(
        "hardware_events_total", *((dict(zip(names, k, strict=True)), n) for k, n in events.items())
    )
    add("exit_code", (why, record["exit_code"]))
    add("updated_timestamp_seconds", ({}, round(time.time(), 3)))
    return "\n".join(lines) + "\n"


def _program(command: list[str]) -> str:
    """Without its arguments, since everyone may read metrics. `env` is looked through."""
    if command and os.path.basename(command[0]) == "env":
        for at, word in enumerate(command[1:], 1):
            is_value = command[at - 1] in ("-u", "--unset", "-C", "--chdir", "-S")
            if not (is_value or word.startswith("-") or "=" in word):
                return _program(command[at:])
    return "".join(command[:1])


def _escaped(value: object) -> str:
    words = str(value)[:_LONGEST_LABEL].split("\n")
    return r"\n".join(re.sub(r'["\\]', r"\\\g<0>", text.printable(line)) for line in words)
