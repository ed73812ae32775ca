"""--wandb with W&B's real client, against a stand-in for its server."""

import json
import os
import signal

import psutil
import pytest

from wandb_server import Server

# A service of W&B's that is killed leaves its socket, with us or without.
WANDB = """
        os.environ["TMPDIR"] = os.getcwd()
        import wandb
        """


@pytest.fixture
def server(box):
    server = Server()
    server.env = {
        "HOME": str(box.dir),
        "WANDB_BASE_URL": server.url,
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
    }
    yield server
    server.is_up.set(), server.shutdown(), server.server_close()


def start(box, server, source, *flags, form="alone", **env):
    return box.start(WANDB + source, "--each", "--wandb", *flags, form=form, env=server.env | env)


def sync(box, server):
    assert not server.runs
    job = box.call("wandb", "sync", *box.dir.glob("wandb/offline-run-*"), env=server.env)
    assert job.code == 0 and "ERROR" not in job.err, job.err


def endings(server):
    return {name: run["exits"][-1] for name, run in server.runs.items()}


def test_a_killed_ranks_cause_reaches_every_ranks_run_and_nothing_else_changes(box, server):
    source = """
        run = wandb.init(id=f"r{me()}", project="mine", name="named", config={"rate": 3})
        mark(f"up{me()}"), hang()
        """
    job = start(box, server, source, form="local", WANDB_NAME="other")
    box.marked("up0"), box.marked("up1")
    os.kill(box.marked("up1")["pid"], signal.SIGKILL)
    record = job.finish().expect(137, "task-failed", rank=1).record
    assert endings(server) == {"r0": 137, "r1": 137}
    run = server.runs["r0"]
    assert (run["project"], run["displayName"]) == ("mine", "named")
    assert json.loads(run["config"])["rate"] == {"value": 3} and run["program"].endswith("task.py")
    told = {key: value for key, value in run["summary"].items() if key.startswith("rankguard/")}
    assert told == {
        **{f"rankguard/{key}": record[key] for key in ("status", "exit_code", "finished_at")},
        **{f"rankguard/cause_{key}": record["cause"][key] for key in ("kind", "rank", "host")},
        "rankguard/cause_message": record["cause"]["message"],
        "rankguard/job": record["id"],
        "rankguard/attempt": 1,
    }


@pytest.mark.slow
def test_a_success_leaves_a_finished_run_alone_and_ends_an_abandoned_one(box, server):
    source = """
        wandb.init(id="ended").finish(), wandb.init(mode="disabled").finish()
        wandb.init(id="abandoned"), os._exit(0)
        """
    assert not start(box, server, source).finish().expect(0).said
    exits = {name: run["exits"] for name, run in server.runs.items()}
    assert exits == {"ended": [0], "abandoned": [0]}


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.slow
def test_each_attempts_run_gets_that_attempts_ending(box, server, mode):
    source = """
        attempt = os.environ["RANKGUARD_ATTEMPT"]
        wandb.init(id="earlier" + attempt).finish()
        run = wandb.init(id="last" + attempt)
        run.log({"loss": 2, "long": "x" * 100_000})
        if attempt == "1": raise SystemExit(255)  # which W&B takes for a success
        rankguard.should_stop(), mark("up")
        while not rankguard.should_stop(): time.sleep(0.01)
        run.finish()
        """
    job = start(box, server, source, "--max-restarts", "1", WANDB_MODE=mode)
    box.marked("up"), job.signal(signal.SIGUSR1)
    job.finish().expect(0, "notice")
    if mode == "offline":
        sync(box, server)
    assert endings(server) == {"earlier1": 0, "last1": 1, "earlier2": 0, "last2": 255}
    first, second = (server.runs[name]["summary"] for name in ("last1", "last2"))
    assert (first["rankguard/exit_code"], second["rankguard/cause_kind"]) == (255, "notice")
    assert first["loss"] == second["loss"] == 2


@pytest.mark.slow
def test_offline_runs_that_were_killed_in_mid_write_sync_as_failed(box, server):
    source = """
        for size in 10_000_000, 100_000, 0:
            run = wandb.init(id=str(size), project="mine", reinit="create_new")
            for step in range(size // 50_000): run.log({"long": "x" * 50_000})
            while os.path.getsize(run.settings.sync_file) < size * 0.9: time.sleep(0.01)
        signal.raise_signal(9)
        """
    start(box, server, source, WANDB_MODE="offline").finish().expect(137, "task-failed")
    sync(box, server)
    assert len(server.runs) == 3
    for size, run in server.runs.items():
        assert (run["project"], run["exits"]) == ("mine", [137])
        assert run["summary"]["rankguard/status"] == "FAILED"
        assert size == "0" or "long" in run["summary"]


def test_an_offline_run_with_no_room_for_its_ending_stays_as_it_was(box, server):
    source = """
        import resource
        from pathlib import Path
        from rankguard_launcher.features.wandb import offline as wandb_file
        run = wandb.init(mode="offline")
        path = Path(run.settings.sync_file)
        run.finish(), wandb.teardown()
        before = path.read_bytes()
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 100, -1))
        try: wandb_file.end({"file": path}, {"long": "x" * 1000}, 7)
        except OSError: sys.exit(path.read_bytes() != before)
        sys.exit("there was room")
        """
    job = box.spawn(["python", box.write(WANDB + source)], server.env)
    job.finish(linger=30)  # with no rankguard, W&B's own service takes its time to exit
    assert job.code == 0, job.err


@pytest.mark.parametrize("mode", ["online", "offline"])
@pytest.mark.slow
def test_the_run_ends_once_though_the_hub_is_killed(box, server, mode):
    source = "me() or wandb.init(id='a'), mark(f'up{me()}'), hang()"
    job = start(box, server, source, form="local", WANDB_MODE=mode)
    box.marked("up0"), box.marked("up1"), psutil.Process(job.process.pid).children()[0].kill()
    job.finish().expect(122, "node-lost")
    if mode == "offline":
        sync(box, server)
    run = server.runs["a"]
    assert (
        run["exits"].index(122) == len(run["exits"]) - 1
    )  # W&B's service may answer our TERM first
    assert run["summary"]["rankguard/cause_kind"] == "node-lost"


def test_a_job_that_makes_no_run_gets_one(box, server):
    env = server.env | {"WANDB_PROJECT": "mine"}
    job = box.call("rankguard", "--each", "--wandb", "sh", "-c", "exit 7", env=env)
    assert endings(server) == {job.expect(7, "task-failed").record["id"]: 7}
    assert server.runs[job.record["id"]]["project"] == "mine"


@pytest.mark.slow
def test_a_tracker_that_hangs_costs_one_timeout_and_one_line(box, server):
    server.is_up.clear()
    job = box.call("rankguard", "--each", "--wandb", "true", env=server.env).expect(0)
    assert job.said == ["rankguard: cannot end the W&B run: no answer within 10 s"]
    assert not list((box.dir / "tmp").iterdir())


@pytest.mark.tools
def test_what_it_needs_is_asked_for_before_anything_starts(box):
    job = box.call("rankguard", "--each", "--wandb", "--state-dir", "off", "touch", "ran")
    assert job.code == 2 and "--state-dir" in job.err
    box.build = "openmpi"  # which has no wandb
    (box.dir / "wandb").mkdir()
    job = box.call("rankguard", "--each", "--wandb", "touch", "ran", env={"PYTHONPATH": "."})
    assert job.code == 125 and "pip install wandb" in job.err and not box.has("ran")
