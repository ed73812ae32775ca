"""Which MLflow runs get the job's ending. Only the process that __init__.py starts imports this.

The job's own run always does. So do the runs that its programs made, which the start-up hook has
tagged, unless a program ended one on purpose and went on. No other run is ever written to.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

from mlflow import MlflowClient
from mlflow.entities import RunTag
from mlflow.exceptions import MlflowException

from rankguard_launcher.sinks.timeline import epoch_of

Run = Any
_JOB, _ATTEMPT, _RANK = "rankguard.job", "rankguard.attempt", "rankguard.rank"
_LEFT_OPEN, _EXPERIMENT = "rankguard.left_open", "rankguard.experiment."
_SUCCESSOR = "rankguard.job_run"
_WAY_OUT = 2.0  # a run that ended this shortly before the shutdown was ended by leaving


class Ending(NamedTuple):
    job: str
    run: str
    trackers: str | None  # the file in which programs note the other trackers that they use
    status: str
    attempt: int
    tags: dict[str, str]

    @property
    def finished_at(self) -> float:
        return epoch_of(self.tags["rankguard.finished_at"])

    @property
    def shutdown_at(self) -> float:
        return self.finished_at - float(self.tags.get("rankguard.seconds.shutdown", 0))


def start(job_id: str) -> str:
    client = MlflowClient()
    experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        found = client.get_experiment_by_name(name)
        try:
            experiment = found.experiment_id if found else client.create_experiment(name)
        except MlflowException:
            if not (found := client.get_experiment_by_name(name)):
                raise
            experiment = found.experiment_id  # another job, as of the same array, was first
    return str(client.create_run(experiment, tags={_JOB: job_id}).info.run_id)


def delete(run_id: str) -> None:
    MlflowClient().delete_run(run_id)


def end(ending: Ending) -> str:
    """End the job's run, and return its id.

    A program that makes several runs in turn has used the job's as its first. If the two endings
    differ, that one stays the program's, and the job gets a new run.
    """
    client = MlflowClient()
    run = client.get_run(ending.run)
    run_id = run.data.tags.get(
        _SUCCESSOR, ending.run
    )  # both the guard and the deputy may come here
    is_taken = run.data.tags.get(_ATTEMPT) == str(ending.attempt) and run_id == ending.run
    differs = run.info.status not in ("RUNNING", ending.status)
    if is_taken and differs and _was_followed(run, _search(client, _experiments(run), ending)):
        new = client.create_run(run.info.experiment_id, run.info.start_time, {_JOB: ending.job})
        run_id = new.info.run_id
        client.set_tag(ending.run, _SUCCESSOR, run_id)
    _write(client, run_id, ending.status, ending)
    return str(run_id)


def end_programs_runs(ending: Ending) -> Iterator[None]:
    """Yields whenever a tracker has answered."""
    for client, experiments in _trackers(ending):
        yield
        runs = _search(client, experiments, ending)
        for run in runs:
            if run.info.run_id != ending.run and (status := _true_status(run, runs, ending)):
                if run.data.tags[_ATTEMPT] == str(ending.attempt):
                    _write(client, run.info.run_id, status, ending)
                else:  # the tags and the time are the last attempt's
                    client.set_terminated(run.info.run_id, status, run.info.end_time)
                yield


def _true_status(run: Run, runs: list[Run], ending: Ending) -> str | None:
    """None for a run that the job's ending has nothing to say about."""
    tags, is_open = run.data.tags, run.info.status == "RUNNING"
    is_last_attempt = tags[_ATTEMPT] == str(ending.attempt)
    status = ending.status if is_last_attempt else "FAILED"
    if is_open:
        # One that a bare client made names no source, and may be meant for a job to come.
        return status if status != "FINISHED" or "mlflow.source.name" in tags else None
    if _was_followed(run, runs):
        return None
    ended_at = (run.info.end_time or 0) / 1000
    on_way_out = is_last_attempt and "mlflow.parentRunId" not in tags
    if _LEFT_OPEN in tags or (on_way_out and ended_at > ending.shutdown_at - _WAY_OUT):
        return str(run.info.status) if status == "FINISHED" else status
    return None


def _was_followed(run: Run, runs: list[Run]) -> bool:
    """Whether its rank went on to another run once this one had ended."""
    return any(
        other.info.start_time >= (run.info.end_time or 0)
        and other.info.run_id != run.info.run_id
        and all(other.data.tags.get(tag) == run.data.tags.get(tag) for tag in (_ATTEMPT, _RANK))
        for other in runs
    )


def _write(client: Any, run_id: str, status: str, ending: Ending) -> None:
    client.set_terminated(run_id, status, round(ending.finished_at * 1000))
    client.log_batch(run_id, tags=[RunTag(*item) for item in ending.tags.items()])


def _search(client: Any, experiments: list[str], ending: Ending) -> list[Run]:
    runs, token = [], None
    while experiments:
        page = client.search_runs(experiments, f"tags.`{_JOB}` = '{ending.job}'", page_token=token)
        runs += [run for run in page if _ATTEMPT in run.data.tags]
        if not (token := page.token):
            break
    return runs


def _experiments(run: Run) -> list[str]:
    return [value for tag, value in run.data.tags.items() if tag.startswith(_EXPERIMENT)]


def _trackers(ending: Ending) -> Iterator[tuple[Any, list[str]]]:
    """Each tracker that holds programs' runs, with the experiments that do."""
    others: dict[tuple[str, str], set[str]] = {}
    with contextlib.suppress(OSError, ValueError), open(ending.trackers or "") as file:
        os.unlink(file.name)
        for uri, folder, experiment in map(json.loads, file):
            others.setdefault((uri, folder), set()).add(experiment)
    client = MlflowClient()
    yield client, _experiments(client.get_run(ending.run))
    # After a success they are true as they stand, and one may have been the job's own server.
    for (uri, folder), experiments in others.items() if ending.status != "FINISHED" else ():
        with contextlib.suppress(OSError):
            os.chdir(folder)
        if _still_exists(uri):
            yield MlflowClient(uri), sorted(experiments)


def _still_exists(uri: str) -> bool:
    """MLflow would make anew a store that was temporary, or on another host's own disk."""
    parts = urlparse(uri)
    if parts.scheme == "sqlite":
        return os.path.exists(unquote(parts.path[1:]))
    return parts.scheme not in ("", "file") or os.path.exists(unquote(parts.path))
