"""The job's MLflow run. Each write is a process of its own, so no supervisor imports MLflow."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from rankguard_launcher.model import text
from rankguard_launcher.sinks import store
from rankguard_launcher.sinks.record import Record
from rankguard_launcher.system import python, short_command
from rankguard_launcher.system.runtime import Runtime

ANSWER_TIMEOUT = 10.0
TIMEOUT = 120.0  # for a whole write, which is mostly MLflow's import
_VARIABLE = "_RANKGUARD_MLFLOW"  # read by the start-up hook's _rankguard_mlflow.py
_MARK = "rankguard-run:"
_TICK, _IDLE = 0.25, 0.002


def is_installed() -> bool:
    from importlib.util import find_spec

    return find_spec("mlflow") is not None


class Tracker:
    def __init__(self, runtime: Runtime, record: Record) -> None:
        self.run: dict[str, Any] | None = None  # what programs, and whoever ends it, must know
        self._kill_start: Callable[[], object] | None = None  # until it has answered
        self._runtime, self._record = runtime, record

    @property
    def variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self.run)} if self.run else {}

    def start(self, done: Callable[[], object]) -> None:
        runtime, record = self._runtime, self._record

        def answered(answer: short_command.Answer) -> None:
            if run_id := run_id_in(answer[1]):
                record.fields["mlflow_run"] = run_id
                trackers = record.path(store.TRACKERS) if record.state_dir else None
                self.run = {"job": record.id, "run": run_id, "trackers": trackers}
            elif self._kill_start:
                runtime.say(f"no MLflow run, so the job runs untracked: {_why_not(*answer)}")
            self._kill_start = None
            done()

        argv = python.command(__name__, "start", record.id)
        self._kill_start = short_command.start(runtime, argv, os.environ, TIMEOUT, answered)

    def abandon_start(self) -> None:
        kill, self._kill_start = self._kill_start, None
        if kill:
            kill()

    async def end(self, document: dict[str, Any], job: dict[str, Any]) -> None:
        if not job["tracking"]:
            return
        argv, run_id = end_command(document, job), document["mlflow_run"]
        status, output = await short_command.run(self._runtime, argv, os.environ, TIMEOUT)
        ended = run_id_in(output)
        if ended and ended != run_id:
            await self._record.amend(mlflow_run=ended)
        if status != 0:
            which = "the MLflow runs that the job made" if ended else f"MLflow run {run_id}"
            self._runtime.say(f"cannot end {which}: {_why_not(status, output)}")


def end_command(record: dict[str, Any], job: dict[str, Any]) -> list[str]:
    """Its output names the job's run, as the start's does, if that had to be replaced."""
    tags = {name: record.get(name) for name in ("exit_code", "started_at", "finished_at")}
    cause = record.get("cause") or {}
    tags |= {f"cause.{key}": cause.get(key) for key in ("kind", "rank", "host", "message")}
    tags |= {f"seconds.{name}": record["seconds"].get(name) for name in ("startup", "shutdown")}
    texts = {f"rankguard.{key}": str(value) for key, value in tags.items() if value is not None}
    ending = {"status": record["status"], "attempt": job["attempt"], "tags": texts}
    return python.command(__name__, "end", json.dumps(job["tracking"] | ending))


def run_id_in(output: str) -> str | None:
    return output.rpartition(_MARK)[2].split()[0] if _MARK in output else None


def _why_not(status: int | None, output: str) -> str:
    if status is None:
        return f"MLflow had not loaded and written after {text.duration(TIMEOUT)}"
    return output.rpartition("\n")[2] or f"its process ended with {status}"


def main() -> None:
    try:
        from rankguard_launcher.sinks import mlflow_runs

        patience = _Patience()
        if sys.argv[1] == "start":
            print(_MARK, mlflow_runs.start(sys.argv[2]), flush=True)
        else:
            ending = mlflow_runs.Ending(**json.loads(sys.argv[2]))
            print(_MARK, mlflow_runs.end(ending), flush=True)
            for _ in mlflow_runs.end_programs_runs(ending):
                patience.renew()
    except Exception as error:
        print(f"{type(error).__name__}: {error}".replace("\n", " "), flush=True)
        os._exit(1)
    os._exit(0)


class _Patience:
    """Ends this process once it has waited too long for the tracker.

    Time in which it computes does not count. MLflow imports more as it goes and may be setting up a
    database, which takes long on a busy machine and must not be cut short.
    """

    def __init__(self) -> None:
        import threading

        self.renew()
        clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=self._watch, args=(clock,), daemon=True).start()

    def renew(self) -> None:
        self._waited = 0.0

    def _watch(self, clock: int) -> None:
        while self._waited < ANSWER_TIMEOUT:
            before = time.clock_gettime(clock)
            time.sleep(_TICK)
            if time.clock_gettime(clock) - before < _IDLE:
                self._waited += _TICK
        print(f"no answer within {text.duration(ANSWER_TIMEOUT)}", flush=True)
        os._exit(1)
