"""However a job ends, its exit code, its record and MLflow agree."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from datetime import datetime

import psutil
import pytest

from harness import ROOT, until
from rankguard_launcher.sinks.timeline import KEPT, MAX_NAMES, Timeline

LOOP = "[time.sleep(0.01) for _ in itertools.takewhile(lambda s: not rankguard.should_stop(s), itertools.count())]"  # noqa: E501


@pytest.fixture(scope="session")
def tracker(tmp_path_factory):
    """The environment for a real SQLite store, and MLflow's own client for it."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    uri = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"
    client = mlflow.MlflowClient(uri)
    client.search_experiments()
    return {"MLFLOW_TRACKING_URI": uri}, client


def seconds_between(start, end):
    start, end = (datetime.fromisoformat(stamp.replace("Z", "+00:00")) for stamp in (start, end))
    return (end - start).total_seconds()


# fmt: off
ENDINGS = {
    "normal": ("pass", (), None, 0, None),
    "exception": ("1 / 0", (), None, 1, "task-failed"),
    "run time": (LOOP, ("--exit-after", "3s"), None, 0, "notice"),
    "step interval": (LOOP, ("--exit-every-steps=5", "--early-exit-code=75"), None, 75, "notice"),
    "usr1": (LOOP, (), "usr1", 0, "notice"),
    "term": ("hang()", (), "term", 143, "signal"),
    "crash": ("os.kill(os.getpid(), 11)", (), None, 139, "task-failed"),
    "kill": ("rankguard.connect().run(signal.raise_signal, 9)", (), None, 137, "rank-died"),
    "batch": ("rankguard.connect().run(lambda: 1 / 0)", (), None, 1, "batch-failed"),
    "stall": ("rankguard.connect().run(hang)", ("--stall-timeout", "1"), None, 123, "stall"),
    "probe": ("hang()", ("--probe=! test -e up", "--probe-interval=1"), None, 122, "probe-failed"),
    "rankguard killed": ("hang()", (), "kill", 122, "node-lost"),
}
# fmt: on


# MLflow is slow to load. These give it each of its statuses, and from each process that writes one.
TRACKED_IN_CI = ("normal", "kill", "term", "rankguard killed")


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_ending(box, ending):
    end_as(box, ending)


@pytest.mark.parametrize(
    "ending",
    [pytest.param(e, marks=[pytest.mark.repeat] * (e not in TRACKED_IN_CI)) for e in ENDINGS],
)
def test_mlflow_has_every_ending(box, tracker, ending):
    env, client = tracker
    record, (*_, code, kind) = end_as(box, ending, "--mlflow", env=env), ENDINGS[ending]
    run = client.get_run(record["mlflow_run"])
    assert run.info.status == record["status"] and run.info.end_time
    tags = run.data.tags
    assert (tags["rankguard.exit_code"], tags.get("rankguard.cause.kind")) == (str(code), kind)
    assert tags["rankguard.finished_at"] == record["finished_at"]


def end_as(box, ending, *more, env=None):
    """Returns the record, once it is checked."""
    work, flags, action, code, kind = ENDINGS[ending]
    source = (
        f"import itertools\nwith rankguard.phase('train'):\n mark('up'), time.sleep(0.2)\n {work}"
    )
    job = box.start(source, *more, "--report", "out/report.json", *flags, env=env)
    box.marked("up")
    if action:
        until(lambda: job.record["phases"], "the phase")
    if action == "kill":
        psutil.Process(job.process.pid).children()[0].kill()
    elif action:
        job.signal(getattr(signal, f"SIG{action.upper()}"))
    record = job.finish().expect(code, kind).record
    assert record == json.loads((box.dir / "out/report.json").read_text())
    (phase,) = record["phases"]
    assert (
        record["started_at"] < phase["started_at"] < phase["finished_at"] <= record["finished_at"]
    )
    wall = seconds_between(record["started_at"], record["finished_at"])
    assert sum(record["seconds"].values()) == pytest.approx(wall, abs=0.01)
    assert record["seconds"]["train"] > 0 and "PATH" not in json.dumps(record)
    return record


@pytest.mark.alone
@pytest.mark.torch
def test_the_task_attaches_to_the_run_through_a_real_server_and_cannot_finish_it(box, tracker):
    env, client = tracker
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = ["mlflow", "server", "--port", port, "--workers", "1", "--backend-store-uri"]
    server = box.spawn(
        [*argv, env["MLFLOW_TRACKING_URI"]], env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    )

    def healthy():
        try:
            return (
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
            )
        except OSError:
            assert server.process.poll() is None, server.err

    until(healthy, "the server", 180)
    source = "import mlflow; mlflow.start_run(); mlflow.log_metric('loss', 2); sys.exit(3)"
    env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "MLFLOW_EXPERIMENT_NAME": "ours"}
    record = box.run(source, "--mlflow", env=env).expect(3, "task-failed").record
    run = client.get_run(record["mlflow_run"])
    assert (run.info.status, run.data.metrics) == ("FAILED", {"loss": 2})
    assert client.get_experiment(run.info.experiment_id).name == "ours"


@pytest.mark.slow
def test_a_tracker_that_hangs_leaves_the_job_untracked(box):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        job = box.run("assert 'MLFLOW_RUN_ID' not in os.environ", "--each", "--mlflow", env=env)
    assert "untracked" in job.expect(0).err and job.seconds < 30


@pytest.mark.tools
def test_mlflow_that_is_not_installed(box):
    box.build = "openmpi"
    job = box.run("", "--mlflow")
    assert job.code == 125 and "pip install mlflow" in job.err


@pytest.mark.parametrize(
    ("ending", "code", "status", "launcher"),
    [
        ("pass", 0, "FINISHED", []),
        pytest.param("1 / 0", 1, "FAILED", [], marks=pytest.mark.repeat),
        ("sys.exit(3)", 3, "FAILED", ["rankguard", "--each"]),
        ("os.kill(os.getpid(), 15), hang()", -15, "KILLED", []),
        ("rankguard.should_stop(), os.kill(os.getpid(), 15), mlflow.end_run()", 0, "KILLED", []),
    ],
)
def test_track_mlflow(box, tracker, ending, code, status, launcher):
    env, client = tracker
    source = f"""
        import mlflow
        earlier = sys.excepthook
        sys.excepthook = lambda *error: (log("hook"), earlier(*error))
        rankguard.track_mlflow(), rankguard.track_mlflow()
        print(mlflow.start_run().info.run_id, flush=True)
        {ending}
        """
    job = box.call(*launcher, "python", box.write(source), env=env)
    assert (job.code, client.get_run(job.out.strip()).info.status) == (code, status)
    assert code != 1 or (box.dir / "log0").read_text() == "hook\n"


@pytest.mark.slow
def test_a_run_that_someone_else_started_is_not_touched(box, tracker):
    env, client = tracker
    run_id = client.create_run("0").info.run_id
    source = "import mlflow; mlflow.start_run(); rankguard.track_mlflow(); os.kill(os.getpid(), 15)"
    assert box.call("python", box.write(source), env=env | {"MLFLOW_RUN_ID": run_id}).code == -15
    box.run("sys.exit(1)", "--mlflow", env=env | {"MLFLOW_RUN_ID": run_id}).expect(1, "task-failed")
    assert client.get_run(run_id).info.status == "RUNNING"


def test_time_after_the_work_is_shutdown(box):
    source = "rankguard.connect().submit(time.sleep, 2)"
    seconds = box.run(source).expect(0).record["seconds"]
    assert seconds["shutdown"] > 1.5 > seconds["other"]


def test_nested_repeated_and_concurrent_phases_add_up():
    timeline = Timeline(0)
    for now, rank, names in [
        (1, 0, "a"),
        (2, 1, "a"),
        (3, 0, "ab"),
        (5, 0, ""),
        (6, 1, ""),
        (7, 0, "a"),
    ]:
        timeline.set_phases(now, rank, list(names))
    timeline.set_background(8, "shutdown", overrides=True)
    assert timeline.seconds(10) == {"startup": 2, "a": 4, "b": 2, "other": 0, "shutdown": 2}
    assert [phase["name"] for phase in timeline.phases()] == ["a", "b", "a"]


def test_a_timeline_is_bounded():
    timeline = Timeline(0)
    for number in range(5000):
        timeline.set_phases(number, 0, [str(number)])
    assert len(timeline.phases()) == 2 * KEPT == 5000 - timeline.omitted
    assert (
        len(timeline.seconds(5000)) == MAX_NAMES + 3
        and sum(timeline.seconds(5000).values()) == 5000
    )


@pytest.mark.slow
def test_a_flood_of_odd_phases_grows_neither_record_nor_supervisor(box):
    source = r"""
        import psutil
        supervisor = psutil.Process(os.getppid())
        with rankguard.phase('"\n\x1b[2J\udcff'): before = supervisor.memory_info().rss
        for number in range(200_000):
            with rankguard.phase(f"step {number}"): pass
        assert supervisor.memory_info().rss < before + (10 << 20)
        """
    record = box.run(source, "--each", form="alone").expect(0).record
    assert len(json.dumps(record)) < 200_000 and record["phases"][0]["name"] == '"\n\x1b[2J\udcff'
    assert "\x1b" not in box.call("rankguard", "report").out


@pytest.mark.parametrize("target", ["/dev/full", "/proc/report.json", "."])
def test_a_record_that_cannot_be_written_costs_one_warning(box, target):
    job = box.run("", "--each", "--report", target).expect(0)
    assert len(job.said) == 1 and "cannot write" in job.said[0]


def test_a_format_1_record_opens():
    argv = [sys.executable, "-c", "from rankguard_launcher.entry import main; main()", "report"]
    shown = subprocess.check_output([*argv, ROOT / "tests/fixtures/format-1.json"], text=True)
    assert "rank-died: rank 2 on node2: killed by SIGKILL" in shown and "train" in shown
