"""What the hub's process does around its attempts: record, tracker, notices, summary, requeue."""

import json
import os
import socket
from typing import Any

from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.sinks import store, summary, tracker
from rankguard_launcher.sinks.record import Record
from rankguard_launcher.sites import slurm
from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime

_SIGNALLED_WAIT = 5.0  # for a run that is being created, which would else stay RUNNING


class Leadership:
    def __init__(self, runtime: Runtime, settings: Settings, command: list[str]) -> None:
        self._runtime, self._settings, self._command = runtime, settings, command
        self.record = Record(runtime, settings, command)
        self._hub: Hub | None = None
        self._notice: p.Noticed | None = None  # one of our own, which outlasts an attempt
        self._timing = False
        self._job: dict[str, Any] = {}
        self._tracking = self._start_tracking() if settings.mlflow else None

    def new_hub(self, size: int | None, in_front: bool, variables: dict[str, str]) -> Hub:
        """`variables` are for ranks, past a launcher that must not see them."""
        record = self.record
        self._job = job = {
            "id": record.id,
            "attempt": len(record.fields["attempts"]) + 1,
            "in_front": in_front,
            "host": socket.gethostname(),
            "records": record.targets,
            "ticket_file": record.path(store.TICKET),
            # The run that MLFLOW_RUN_ID is to name, unless it names one of the user's own.
            "run_id": None if os.environ.get("MLFLOW_RUN_ID") else record.fields["mlflow_run"],
            "tracking": self._tracking,
        }
        self._runtime.guard.bequeath(job=job, standing=None)
        welcome = job | {"settings": vars(self._settings), "command": self._command}
        welcome["variables"] = variables | (
            {tracker.VARIABLE: json.dumps(self._tracking)} if self._tracking else {}
        )
        self._hub = hub = Hub(self._runtime, self._settings, record, welcome, size)
        hub.on_first_rank = self._time_notices
        if self._notice:
            hub.post(self._notice)
        return hub

    def conclude(self, verdict: v.Verdict) -> None:
        """Every process is gone by now, so none can write FINISHED over the true status."""
        runtime = self._runtime
        document = self.record.finish(verdict)
        if lines := summary.summary(verdict, next(reversed(self.record.targets), None)):
            runtime.say(lines)
        if self._tracking:
            self._end_tracking(document)
        hub, most = self._hub, self._settings.requeue
        if most and verdict.status == "KILLED" and hub and not hub.stopped_by_user:
            left_early = hub.job.stop.is_heeded and bool(hub.job.stop.notice)
            slurm.requeue(runtime, most, left_early, self._await_neighbours)

    def _await_neighbours(self) -> bool:
        from rankguard_launcher.drivers.hub import neighbours

        state_dir, job = self._settings.state_dir, self.record.fields["slurm_job"]
        timeout = self._settings.checkpoint_timeout
        return bool(state_dir and neighbours.await_end(self._runtime, state_dir, job, timeout))

    def _start_tracking(self) -> dict[str, Any] | None:
        """Returns what the job's programs, and whoever ends the run, need to know of it."""
        runtime, record = self._runtime, self.record
        answers: list[short_command.Answer] = []
        argv = tracker.start_command(record.id)
        kill = short_command.start(runtime, argv, os.environ, tracker.TIMEOUT, answers.append)

        def told_to_end() -> bool:
            return any(isinstance(event, p.Signalled | p.Lost) for event in runtime.unheard)

        runtime.loop.run_until(lambda: answers or told_to_end())
        if not runtime.loop.run_until(lambda: answers, _SIGNALLED_WAIT):
            kill()
            return None
        if not (run_id := tracker.run_id_in(answers[0][1])):
            runtime.say(f"no MLflow run, so the job runs untracked: {tracker.why_not(*answers[0])}")
            return None
        record.fields["mlflow_run"] = run_id
        trackers = record.path(store.TRACKERS) if self._settings.state_dir else None
        return {"job": record.id, "run": run_id, "trackers": trackers}

    def _end_tracking(self, document: dict[str, Any]) -> None:
        argv, run_id = tracker.end_command(document, self._job), document["mlflow_run"]
        status, output = short_command.run(self._runtime, argv, os.environ, tracker.TIMEOUT)
        ended = tracker.run_id_in(output)
        if ended and ended != run_id:
            self.record.amend(mlflow_run=ended)
        if status != 0:
            which = "the MLflow runs that the job made" if ended else f"MLflow run {run_id}"
            self._runtime.say(f"cannot end {which}: {tracker.why_not(status, output)}")

    def _time_notices(self) -> None:
        """From when rank 0 is there, since a launcher may have waited in a queue."""
        if self._timing:
            return
        self._timing = True
        loop, settings = self._runtime.loop, self._settings
        after, margin = settings.exit_after, settings.exit_margin
        loop.later(after, lambda: self._notify(f"it had run {text.duration(after)} (--exit-after)"))

        def heard(left: float | str) -> None:
            if isinstance(left, str):
                self._runtime.say(f"--exit-margin does nothing: the time limit is unknown ({left})")
            else:
                reason = f"the time limit was {text.duration(margin)} away (--exit-margin)"
                loop.later(left - margin, lambda: self._notify(reason))

        if margin < OFF:
            slurm.time_left(self._runtime, self.record.fields["slurm_job"], heard)

    def _notify(self, reason: str) -> None:
        self._notice = p.Noticed(reason)
        if self._hub:
            self._hub.post(self._notice)
