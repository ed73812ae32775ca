"""What the hub's process does around its attempts: record, tracker, notices, summary, requeue."""

import os
import socket
from typing import Any

from rankguard_launcher import protocol as p
from rankguard_launcher import text
from rankguard_launcher.core import verdict as v
from rankguard_launcher.lead import store, summary, tracker
from rankguard_launcher.lead.hub import Hub
from rankguard_launcher.lead.record import Record
from rankguard_launcher.schedulers import slurm
from rankguard_launcher.settings import OFF, Settings
from rankguard_launcher.system import errand
from rankguard_launcher.system.runtime import Runtime


class Leadership:
    def __init__(self, runtime: Runtime, settings: Settings, command: list[str]) -> None:
        self._runtime, self._settings, self._command = runtime, settings, command
        self.record = Record(runtime, settings, command)
        self._hub: Hub | None = None
        self._notice: p.Noticed | None = None  # one of our own, which outlasts an attempt
        self._timing = False
        if settings.mlflow:
            self._start_tracking()

    def new_hub(self, size: int | None, in_front: bool, variables: dict[str, str]) -> Hub:
        """`variables` are for ranks, past a launcher that must not see them."""
        record = self.record
        job: dict[str, Any] = {
            "id": record.id,
            "attempt": len(record.fields["attempts"]) + 1,
            "in_front": in_front,
            "host": socket.gethostname(),
            "records": record.targets,
            "ticket_file": record.path(store.TICKET),
            "run_id": record.fields["mlflow_run"],
        }
        self._runtime.guard.bequeath(job=job, standing=None)
        welcome = job | {"settings": vars(self._settings), "command": self._command}
        welcome["variables"] = variables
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
        if document["mlflow_run"]:
            argv = tracker.end_command(document)
            status, output = errand.run(runtime, argv, os.environ, tracker.TIMEOUT)
            if status != 0:
                runtime.say(
                    f"cannot end MLflow run {document['mlflow_run']}: {_why(status, output)}"
                )
        hub, most = self._hub, self._settings.requeue
        if most and verdict.status == "KILLED" and hub and not hub.stopped_by_user:
            slurm.requeue(runtime, most, left_early=hub.job.heeded and bool(hub.job.notice))

    def _start_tracking(self) -> None:
        argv = tracker.start_command(self.record.id)
        status, output = errand.run(self._runtime, argv, os.environ, tracker.TIMEOUT)
        self.record.fields["mlflow_run"] = tracker.run_id_in(output)
        if not self.record.fields["mlflow_run"]:
            self._runtime.say(f"no MLflow run, so the job runs untracked: {_why(status, output)}")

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


def _why(status: int | None, output: str) -> str:
    if status is None:
        return f"no answer within {text.duration(tracker.TIMEOUT)}"
    return output.rpartition("\n")[2]
