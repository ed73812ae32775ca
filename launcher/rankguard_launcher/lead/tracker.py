"""The job's MLflow run. Each write is a process of its own, so no supervisor imports MLflow."""

import json
import os
import sys
from typing import Any

from rankguard_launcher.system import python

TIMEOUT = 10.0
_MARK = "rankguard-run:"


def is_installed() -> bool:
    from importlib.util import find_spec

    return find_spec("mlflow") is not None


def start_command(job_id: str) -> list[str]:
    return python.command(__name__, "start", job_id)


def run_id_in(output: str) -> str | None:
    return output.rpartition(_MARK)[2].split()[0] if _MARK in output else None


def end_command(record: dict[str, Any]) -> list[str]:
    tags = {name: record[name] for name in ("exit_code", "started_at", "finished_at")}
    cause = record["cause"] or {}
    tags |= {f"cause.{key}": cause.get(key) for key in ("kind", "rank", "host", "message")}
    tags |= {f"seconds.{name}": record["seconds"].get(name) for name in ("startup", "shutdown")}
    texts = {f"rankguard.{key}": str(value) for key, value in tags.items() if value is not None}
    return python.command(
        __name__, "end", record["mlflow_run"], record["status"], json.dumps(texts)
    )


def main() -> None:
    try:
        import mlflow

        (_start if sys.argv[1] == "start" else _end)(mlflow, *sys.argv[2:])
    except Exception as error:
        print(f"{type(error).__name__}: {error}".replace("\n", " "), flush=True)
        os._exit(1)
    os._exit(0)


def _start(mlflow: Any, job_id: str) -> None:
    client = mlflow.MlflowClient()
    experiment = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
    if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
    run = client.create_run(experiment, tags={"rankguard.job": job_id})
    print(_MARK, run.info.run_id, flush=True)


def _end(mlflow: Any, run_id: str, status: str, tags: str) -> None:
    from rankguard_launcher.lead.timeline import epoch_of

    client, values = mlflow.MlflowClient(), json.loads(tags)
    client.set_terminated(run_id, status, round(epoch_of(values["rankguard.finished_at"]) * 1000))
    client.log_batch(run_id, tags=[mlflow.entities.RunTag(*item) for item in values.items()])
