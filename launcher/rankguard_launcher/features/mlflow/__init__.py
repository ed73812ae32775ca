"""The job's MLflow run. Each write is a process of its own, so the hub never imports MLflow."""

import json
import os
import sys
import time
from importlib.util import find_spec

from rankguard_launcher.drivers.hub.plugin import HubPlugin, Json
from rankguard_launcher.model import codes, text
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sinks import store
from rankguard_launcher.system import python, short_command
from rankguard_launcher.system.runtime import Runtime

ANSWER_TIMEOUT = 10.0
TIMEOUT = 120.0  # for a whole write, which is mostly MLflow's import
_VARIABLE = "_RANKGUARD_MLFLOW"  # read by the start-up hook's _rankguard_mlflow.py
_MARK = "rankguard-run:"
_TICK, _IDLE = 0.25, 0.002


class MLflow(HubPlugin):
    _is_too_late = False

    @staticmethod
    def check(settings: Settings) -> None:
        if not find_spec("mlflow"):
            problem = "--mlflow needs MLflow: pip install mlflow"
            raise text.Refusal(problem, codes.CANNOT_START)

    async def prepare(self) -> None:
        runtime, record = self.hub.runtime, self.hub.record
        argv = python.command(__name__, "start", record.id)
        status, output = await short_command.run(
            runtime, argv, os.environ, TIMEOUT, is_called_off=lambda: self._is_too_late
        )
        if run_id := _run_id_in(output):
            record.fields["mlflow_run"] = run_id
            trackers = record.path(store.TRACKERS) if record.state_dir else None
            self.note = {"job": record.id, "run": run_id, "trackers": trackers}
            self.variables = {_VARIABLE: json.dumps(self.note)}
            if not os.environ.get("MLFLOW_RUN_ID"):  # or it names a run of the user's own
                self.exported = {"MLFLOW_RUN_ID": run_id}
        elif not self._is_too_late:
            runtime.say(f"no MLflow run, so the job runs untracked: {_why_not(status, output)}")

    def attempt_begins(self) -> None:
        self._is_too_late = True

    async def withdraw(self) -> None:
        self._is_too_late = True
        if self.note:
            argv = python.command(__name__, "delete", self.note["run"])
            await short_command.run(self.hub.runtime, argv, os.environ, TIMEOUT)

    @staticmethod
    async def end(runtime: Runtime, note: Json, job: Json, record: Json) -> Json:
        argv = _end_command(note, record, job)
        status, output = await short_command.run(runtime, argv, os.environ, TIMEOUT)
        ended = _run_id_in(output)
        if status != 0:
            which = "the MLflow runs that the job made" if ended else f"MLflow run {note['run']}"
            runtime.say(f"cannot end {which}: {_why_not(status, output)}")
        return {"mlflow_run": ended or note["run"]}


def _end_command(note: Json, record: Json, job: Json) -> list[str]:
    """Its output names the job's run, as the start's does, if that had to be replaced."""
    tags = {name: record.get(name) for name in ("exit_code", "started_at", "finished_at")}
    cause = record.get("cause") or {}
    tags |= {f"cause.{key}": cause.get(key) for key in ("kind", "rank", "host", "message")}
    tags |= {f"seconds.{name}": record["seconds"].get(name) for name in ("startup", "shutdown")}
    texts = {f"rankguard.{key}": str(value) for key, value in tags.items() if value is not None}
    ending = {"status": record["status"], "attempt": job["attempt"], "tags": texts}
    return python.command(__name__, "end", json.dumps(note | ending))


def _run_id_in(output: str) -> str | None:
    return output.rpartition(_MARK)[2].split()[0] if _MARK in output else None


def _why_not(status: int | None, output: str) -> str:
    if status is None:
        return f"MLflow had not loaded and written after {text.duration(TIMEOUT)}"
    return output.rpartition("\n")[2] or f"its process ended with {status}"


def main() -> None:
    try:
        from rankguard_launcher.features.mlflow import runs

        patience = _Patience()
        if sys.argv[1] == "start":
            print(_MARK, runs.start(sys.argv[2]), flush=True)
        elif sys.argv[1] == "delete":
            runs.delete(sys.argv[2])
        else:
            ending = runs.Ending(**json.loads(sys.argv[2]))
            print(_MARK, runs.end(ending), flush=True)
            for _ in runs.end_programs_runs(ending):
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
