"""--mlflow beside a program that uses MLflow itself."""

import os
import signal

import psutil
import pytest

import recipes
from harness import PROGRAMS, until


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    path = tmp_path_factory.mktemp("mlflow") / "runs.db"
    mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path.read_bytes()


class Store:
    def __init__(self, path, contents):
        import mlflow

        path.write_bytes(contents)
        self.env = {"MLFLOW_TRACKING_URI": f"sqlite:///{path}"}
        self.client = mlflow.MlflowClient(f"sqlite:///{path}")

    def runs(self, experiment="Default"):
        found = self.client.get_experiment_by_name(experiment)
        return {run.info.run_name: run for run in self.client.search_runs([found.experiment_id])}

    def statuses(self, experiment="Default"):
        return {name: run.info.status for name, run in self.runs(experiment).items()}

    def run_of(self, record):
        run = self.client.get_run(record["mlflow_run"])
        assert run.info.status == record["status"]
        assert run.data.tags["rankguard.exit_code"] == str(record["exit_code"])
        return run


@pytest.fixture
def store(box, empty_store):
    return Store(box.dir / "runs.db", empty_store)


def start(box, store, source, *flags, form="alone", **env):
    return box.start(source, "--each", "--mlflow", *flags, form=form, env=store.env | env)


@pytest.mark.slow
@pytest.mark.long
def test_ranks_share_the_jobs_run_though_their_parameters_differ(box, store):
    source = """
        from mlflow import log_param, log_params, start_run
        me() and await_file("logged")
        run = start_run()
        log_param("rank", me()), log_params({"seed": me(), f"own{me()}": 1}), mark("logged")
        """
    run = store.run_of(start(box, store, source, form="local").finish().expect(0).record)
    assert len(store.runs()) == 1 and run.data.tags["mlflow.source.name"] == "task.py"
    assert run.data.params == {"rank": "0", "seed": "0", "own0": "1", "own1": "1"}
    assert run.data.tags["rankguard.param.1.rank"] == run.data.tags["rankguard.param.1.seed"] == "1"


@pytest.mark.slow
@pytest.mark.long
def test_runs_in_the_programs_own_experiment_get_the_ending_unless_it_ended_them(box, store):
    mine = store.client.create_experiment("mine")
    store.client.create_run(mine, run_name="stranger's")
    resumed = store.client.create_run(mine, run_name="resumed").info.run_id
    source = f"""
        import mlflow
        mlflow.set_experiment("mine")
        with mlflow.start_run(run_name="earlier"): pass
        mlflow.start_run("{resumed}")
        mlflow.start_run(run_name="parent", nested=True)
        with mlflow.start_run(run_name="done child", nested=True): pass
        mlflow.start_run(run_name="open child", nested=True)
        sys.exit(3)
        """
    job = start(box, store, source).finish().expect(3, "task-failed")
    assert store.statuses("mine") == {
        **dict.fromkeys(("stranger's", "resumed"), "RUNNING"),
        **dict.fromkeys(("earlier", "done child"), "FINISHED"),
        **dict.fromkeys(("parent", "open child"), "FAILED"),
    }
    runs = store.runs("mine")
    assert runs["open child"].data.tags["rankguard.exit_code"] == "3"
    assert not any(tag.startswith("rankguard") for tag in runs["resumed"].data.tags)
    store.run_of(job.record)


@pytest.mark.torch
@pytest.mark.long
def test_the_first_of_several_runs_keeps_its_status_though_it_was_the_jobs(box, store):
    source = """
        import mlflow, sklearn.dummy
        mlflow.sklearn.autolog(log_models=False, log_datasets=False)
        for strategy in ("mean", "median"):
            sklearn.dummy.DummyRegressor(strategy=strategy).fit([[0], [1]], [0, 1])
        with mlflow.start_run(): mlflow.log_param("strategy", "last"), 1 / 0
        """
    record = start(box, store, source).finish().expect(1, "task-failed").record
    statuses = {run.data.params.get("strategy"): run.info.status for run in store.runs().values()}
    assert statuses == {"mean": "FINISHED", "median": "FINISHED", "last": "FAILED", None: "FAILED"}
    assert not store.run_of(record).data.params


@pytest.mark.slow
@pytest.mark.long
def test_a_run_that_was_ended_long_before_the_failure_keeps_its_status(box, store):
    source = """
        import mlflow
        with mlflow.start_run(experiment_id=mlflow.create_experiment("mine"), run_name="a"): pass
        time.sleep(4), sys.exit(3)
        """
    store.run_of(start(box, store, source).finish().expect(3, "task-failed").record)
    assert store.statuses("mine") == {"a": "FINISHED"}


@pytest.mark.slow
def test_each_attempts_run_gets_that_attempts_ending(box, store):
    source = """
        import mlflow
        mlflow.set_experiment("mine")
        run = mlflow.start_run(run_name=os.environ["RANKGUARD_ATTEMPT"])
        assert run.info.run_name == "2"
        with run:
            rankguard.should_stop(), mark("up")
            while not rankguard.should_stop(): time.sleep(0.01)
        """
    job = start(box, store, source, "--max-restarts", "1")
    box.marked("up"), job.signal(signal.SIGUSR1)
    store.run_of(job.finish().expect(0, "notice").record)
    assert store.statuses("mine") == {"1": "FAILED", "2": "KILLED"}


@pytest.mark.slow
def test_a_run_in_the_programs_own_tracker_gets_the_ending(box, store, empty_store):
    other = Store(box.dir / "other.db", empty_store)
    source = """
        import mlflow
        os.mkdir("work"), os.chdir("work"), mlflow.set_tracking_uri("sqlite:///../other.db")
        mlflow.start_run(os.environ.get("MLFLOW_RUN_ID"), run_name="a"), signal.raise_signal(9)
        """
    store.run_of(start(box, store, source).finish().expect(137, "task-failed").record)
    assert other.statuses() == {"a": "FAILED"}
    assert not list(box.dir.glob("state/rankguard/jobs/*.trackers"))


@pytest.mark.slow
@pytest.mark.long
def test_the_users_own_run_id_is_resumed(box, store):
    own = store.client.create_run("0").info.run_id
    source = "import mlflow; mlflow.log_metric('loss', 2)"
    record = start(box, store, source, MLFLOW_RUN_ID=own).finish().expect(0).record
    assert store.client.get_run(own).data.metrics == {"loss": 2}
    assert not store.run_of(record).data.metrics


@pytest.mark.torch
@pytest.mark.long
def test_lightnings_recipe_saves_on_term_and_its_loggers_run_gets_the_ending(box, store):
    store.run_of(recipes.stop_and_resume(box, "Lightning", RANKGUARD_MLFLOW="1", **store.env))
    (run,) = store.runs("tiny").values()
    assert (run.info.status, run.data.tags["rankguard.cause.kind"]) == ("KILLED", "signal")


def slow_import(box, condition="True"):
    (box.dir / "slow").mkdir()
    (box.dir / "slow/sitecustomize.py").write_text(
        "import os, sys, time\n"
        "def hook(event, arguments):\n"
        f"    if event == 'import' and arguments[0] == 'mlflow' and {condition}:\n"
        "        open('importing', 'w').close(), time.sleep(11)\n"
        "sys.addaudithook(hook)\n"
    )
    return {"PYTHONPATH": f"{box.dir}/slow:{PROGRAMS}"}


@pytest.mark.slow
@pytest.mark.long
def test_a_slow_import_is_not_held_against_the_tracker(box, store):
    job = start(box, store, "", form="local", **slow_import(box)).finish().expect(0)
    assert store.run_of(job.record) and job.err == ""


@pytest.mark.slow
def test_nor_is_it_when_the_guard_ends_the_run(box, store):
    job = start(box, store, "mark('up'), hang()", **slow_import(box, "os.path.exists('up')"))
    box.marked("up"), psutil.Process(job.process.pid).children()[0].kill()
    store.run_of(job.finish().expect(122, "node-lost").record)


@pytest.mark.slow
def test_a_signal_does_not_wait_for_the_import(box, store):
    job = start(box, store, "hang()", **slow_import(box))
    until(lambda: box.has("importing")), job.signal(signal.SIGTERM)
    assert job.finish().expect(143, "signal").record["mlflow_run"] is None
    assert not store.runs()
