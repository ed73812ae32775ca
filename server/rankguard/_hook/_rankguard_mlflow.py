"""Under --mlflow, keeps the job's run out of the program's way, and tags the program's own runs.

MLflow resumes the run in MLFLOW_RUN_ID in every process, and fails if the program has chosen
another tracker or experiment, or if two processes log different parameters. So the job's run goes
only where it fits, and a parameter that clashes in it becomes a tag. Any other run is made as it
would be without us, and tagged, so that features/mlflow/ can give it the job's ending.

Like its neighbours, this keeps to the syntax of 3.6 and imports nothing of rankguard.
"""

import atexit
import contextlib
import functools
import inspect
import json
import os
import sys

import _rankguard_notes  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RUN_ID, _ATTEMPT = "MLFLOW_RUN_ID", "rankguard.attempt"


def install() -> None:
    if "_RANKGUARD_MLFLOW" in os.environ:
        _Tracking(sys.modules["mlflow"], json.loads(os.environ["_RANKGUARD_MLFLOW"]))


class _Tracking:
    def __init__(self, mlflow: "Any", job: "dict[str, Any]") -> None:
        self._mlflow, self._fluent = mlflow, mlflow.tracking.fluent
        self._job_run, self._trackers = job["run"], job["trackers"]
        self._rank = os.environ["_RANKGUARD_JOB"].split()[3]
        self._tags = {
            "rankguard.job": job["job"],
            _ATTEMPT: os.environ["RANKGUARD_ATTEMPT"],
            "rankguard.rank": self._rank,
        }
        self._made: set[str] = set()
        self._announced: set[tuple[str, str]] = set()
        self._wrap_create_run(mlflow.MlflowClient)
        self._wrap_params(mlflow.MlflowClient)
        self._wrap_start_run(self._fluent.start_run)
        atexit.register(self._note_open_run)  # runs before MLflow's, which writes FINISHED

    def _wrap_start_run(self, original: "Any") -> None:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def start_run(*args: "Any", **kwargs: "Any") -> "Any":
            with contextlib.suppress(Exception):
                call = signature.bind(*args, **kwargs)
                self._steer(call.arguments)
                args, kwargs = call.args, call.kwargs
            return original(*args, **kwargs)

        for name, module in list(sys.modules.items()):
            is_mlflows = name.partition(".")[0] == "mlflow" and module
            if is_mlflows and vars(module).get("start_run") is original:
                vars(module)["start_run"] = start_run

    def _wrap_create_run(self, client_class: "Any") -> None:
        original = client_class.create_run
        signature = inspect.signature(original)

        @functools.wraps(original)
        def create_run(client: "Any", *args: "Any", **kwargs: "Any") -> "Any":
            with contextlib.suppress(Exception):
                call = signature.bind(client, *args, **kwargs)
                call.arguments["tags"] = {**(call.arguments.get("tags") or {}), **self._tags}
                args, kwargs = call.args[1:], call.kwargs
            run = original(client, *args, **kwargs)
            with contextlib.suppress(Exception):
                self._made.add(run.info.run_id)
                self._announce(client, run.info.experiment_id)
            return run

        client_class.create_run = create_run

    def _wrap_params(self, client_class: "Any") -> None:
        one, many = client_class.log_param, client_class.log_batch

        def clashes(run_id: str, error: Exception) -> bool:
            return run_id == self._job_run and "Changing param values" in str(error)

        @functools.wraps(one)
        def log_param(
            client: "Any", run_id: str, key: str, value: "Any", *a: "Any", **k: "Any"
        ) -> "Any":
            try:
                return one(client, run_id, key, value, *a, **k)
            except Exception as error:
                if not clashes(run_id, error):
                    raise
            client.set_tag(run_id, f"rankguard.param.{self._rank}.{key}", value)
            return value

        @functools.wraps(many)
        def log_batch(
            client: "Any",
            run_id: str,
            metrics: "Any" = (),
            params: "Any" = (),
            *a: "Any",
            **k: "Any",
        ) -> "Any":
            try:
                return many(client, run_id, metrics, params, *a, **k)
            except Exception as error:
                if not clashes(run_id, error):
                    raise
            for param in params:
                log_param(client, run_id, param.key, param.value)
            return many(client, run_id, metrics, (), *a, **k)

        client_class.log_param, client_class.log_batch = log_param, log_batch

    def _steer(self, arguments: "dict[str, Any]") -> None:
        """Decide whether this call of start_run gets the job's run."""
        named = arguments.get("run_id")
        if (named or os.environ.get(_RUN_ID)) != self._job_run:
            return
        if named and self._fits(arguments):
            return
        arguments["run_id"] = None
        if os.environ.get(_RUN_ID) == self._job_run:
            del os.environ[_RUN_ID]  # as MLflow does
        is_child = arguments.get("parent_run_id") or self._mlflow.active_run()
        if not is_child and self._fits(arguments):
            arguments["run_id"] = self._job_run
            if self._rank == "0":
                self._claim()

    def _fits(self, arguments: "dict[str, Any]") -> bool:
        try:
            info = self._mlflow.MlflowClient().get_run(self._job_run).info
            chosen = {arguments.get("experiment_id"), self._fluent._get_experiment_id()} - {None}
        except Exception:  # as from another tracker
            return False
        return info.lifecycle_stage == "active" and set(map(str, chosen)) <= {info.experiment_id}

    def _claim(self) -> None:
        """Give the job's run the user, source and commit that a new run would have been given."""
        texts = sys.modules["mlflow.tracking.context.registry"].resolve_tags(self._tags)
        tags = [self._mlflow.entities.RunTag(*item) for item in texts.items()]
        self._mlflow.MlflowClient().log_batch(self._job_run, tags=tags)

    def _announce(self, client: "Any", experiment: str) -> None:
        """Say where to search: on the job's run, or, from another tracker, in a private file."""
        uri = client._tracking_client.tracking_uri
        if (uri, experiment) in self._announced:
            return
        self._announced.add((uri, experiment))
        try:
            client.set_tag(self._job_run, "rankguard.experiment." + experiment, experiment)
        except Exception:
            if self._trackers:
                _rankguard_notes.add(self._trackers, [uri, os.getcwd(), experiment])

    def _note_open_run(self) -> None:
        with contextlib.suppress(Exception):
            run = self._mlflow.active_run()
            if run and run.info.run_id in self._made:
                self._mlflow.MlflowClient().set_tag(run.info.run_id, "rankguard.left_open", "true")
