"""Each task has one thin parent, and each host one agent."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from harness import AS_TYPED, FORMS, LONG, PROGRAMS, mpirun, until

UP = "mark(f'up{me()}'), await_file('go')"


def ours(job):
    """The command lines of our own processes."""
    lines = (" ".join(process.cmdline()) for process in job.survivors())
    return [line for line in lines if "rankguard" in line and "hydra" not in line]


@pytest.mark.parametrize(("form", "others"), [("local", 4), ("front", 4), ("inside", 1)])
def test_eight_ranks_have_one_agent_and_a_thin_parent_each(box, form, others):
    """The others are the agent; and in front the guard, the hub and mpiexec, which names us."""
    job = box.start(UP, "--each", n=8, form=form)
    ranks = [box.marked(f"up{rank}") for rank in range(8)]
    assert len({rank["agent"] for rank in ranks}) == 1
    assert [psutil.Process(rank["pid"]).ppid() for rank in ranks] == [r["parent"] for r in ranks]
    assert len(job.survivors()) <= 2 * 8 + others + 2, ours(job)
    for rank in ranks:
        assert "site-packages" not in open(f"/proc/{rank['parent']}/maps").read()  # noqa: SIM115
    (box.dir / "go").touch()
    job.finish().expect(0)


def test_an_agent_that_is_short_of_descriptors_leaves_the_next_ranks_to_another(box):
    job = box.spawn(
        ["prlimit", "--nofile=160", *box.argv("local", 8, ["--each"]), "python", box.write(UP)]
    )
    assert len({box.marked(f"up{rank}")["agent"] for rank in range(8)}) == 3
    (box.dir / "go").touch()
    job.finish().expect(0)


def test_tasks_in_different_folders_have_their_own_agents(box):
    (box.dir / "other").mkdir()
    command = ["rankguard", "--each", "sh", "-c", "echo $_RANKGUARD_AGENT $(basename $PWD)"]
    tasks = "-n", "2", *command, ":", "-n", "1", "-wdir", box.dir / "other", *command
    lines = set(box.call(*mpirun("mpich"), *tasks).expect(0).out.splitlines())
    assert sorted(line.split()[1] for line in lines) == sorted([box.dir.name, "other"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("victim", ["parent", "agent"])
def test_a_daemon_does_not_outlive_the_death_of_either(box, form, victim):
    source = "subprocess.run('setsid sleep 999 &', shell=True), " + UP
    job = box.start(source, "--each", form=form)
    box.marked("up0")
    os.kill(box.marked("up1")[victim], signal.SIGKILL)
    assert job.finish(linger=30).code != 0 and job.record["status"] == "FAILED"


@pytest.mark.parametrize("form", FORMS)
def test_a_save_that_prints_and_uses_mpi_goes_on_when_the_agent_dies(mpi, form):
    source = """
        barrier()
        signal.signal(signal.SIGTERM, lambda *_: mark(f"told{me()}"))
        mark(f"up{me()}"), await_file(f"told{me()}", "killed")
        print("." * 200_000, "saving", file=sys.stderr), barrier()
        time.sleep(2 * me()), log("saved")
        """
    job = mpi.start(source, "--each", "--stall-timeout", "1h", "--term-grace", "0.2", form=form)
    first, _ = mpi.marked("up0"), mpi.marked("up1")
    os.kill(first["parent"], signal.SIGTERM)
    mpi.marked("told0"), mpi.marked("told1"), until(lambda: job.record["cause"], "the cause")
    os.kill(first["agent"], signal.SIGKILL), (mpi.dir / "killed").touch()
    job.finish(linger=30)
    assert mpi.has("log0") and mpi.has("log1") and job.err.count("saving") == 2, job.said
    assert (job.record["status"], job.record["exit_code"]) == ("KILLED", 143)


@pytest.mark.parametrize("form", FORMS)
def test_ranks_get_term_and_its_grace_when_the_agent_dies(mpi, form):
    source = """
        barrier()
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(4 * me()), log("saved"), os._exit(0)))
        mark(f"up{me()}"), hang()
        """
    job = mpi.start(source, "--each", form=form)
    mpi.marked("up0"), os.kill(mpi.marked("up1")["agent"], signal.SIGKILL)
    assert job.finish(linger=30).record["exit_code"] == 122
    assert mpi.has("log0") and mpi.has("log1"), job.said


def test_a_served_task_still_has_its_ranks_for_its_save_when_the_agent_dies(box):
    source = """
        world = rankguard.connect()
        signal.signal(signal.SIGTERM, lambda *_: mark("told"))
        world.run(barrier), mark("up"), await_file("told", "killed"), time.sleep(1)
        world.run(lambda: log("saved"))
        """
    job = box.start(source)
    agent = box.marked("up")["agent"]
    job.signal(signal.SIGTERM), box.marked("told")
    os.kill(agent, signal.SIGKILL), (box.dir / "killed").touch()
    job.finish(linger=30).expect(143, "signal")
    assert box.has("log0") and box.has("log1"), job.err


def test_a_stopped_parent_does_not_keep_the_job_from_ending(box):
    job = box.start(UP, "--each", "--peer-timeout", "3")
    box.marked("up0"), os.kill(box.marked("up1")["parent"], signal.SIGSTOP)
    (box.dir / "go").touch()
    job.finish().expect(122, "node-lost", rank=1)


@pytest.mark.slow
def test_stacks_are_read_where_only_an_ancestor_may_look(box):
    library = box.dir / "yama.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, PROGRAMS / "yama.c"], check=True)
    job = box.start(UP, "--each", *LONG, env={"LD_PRELOAD": str(library)})
    pid = box.marked("up0")["pid"]
    box.marked("up1")
    stranger = box.call(
        "python", "-c", f"open('/proc/{pid}/mem')", env={"LD_PRELOAD": str(library)}
    )
    assert "PermissionError" in stranger.err
    assert "in await_file" in box.call("rankguard", "stacks").out
    (box.dir / "go").touch()
    job.finish().expect(0)


@pytest.mark.parametrize(
    ("flags", "features"),
    [([], set()), (["--each", "--probe", "true", "--metrics", "m"], {"each", "probe", "metrics"})],
)
def test_a_job_imports_only_the_features_that_it_uses(box, flags, features):
    env = AS_TYPED | {"PYTHONVERBOSE": "1"}
    lines = box.call("rankguard", *flags, "true", env=env).err.splitlines()
    prefix = "import 'rankguard_launcher.features."
    names = (line.removeprefix(prefix) for line in lines if line.startswith(prefix))
    assert {name.partition("'")[0] for name in names} == features
    assert not any(line.startswith("import 'click'") for line in lines)


def test_doctor_and_the_record_name_a_library_that_its_adapter_does_not_fit(box):
    for folder in ("wandb", "wandb-99.0.dist-info"):
        (box.dir / "site" / folder).mkdir(parents=True)
    (box.dir / "site/wandb/__init__.py").write_text("__version__ = '99.0'")
    (box.dir / "site/wandb-99.0.dist-info/METADATA").write_text("Name: wandb\nVersion: 99.0\n")
    (box.dir / "doctor.py").write_text(
        "import sys; sys.path.insert(0, 'site')\nfrom rankguard_launcher.entry import main; main()"
    )
    findings = json.loads(box.call("python", "doctor.py", "doctor", "--json").out)["findings"]
    (warning,) = [
        one for one in findings if (one["subject"], one["level"]) == ("adapter", "warning")
    ]
    assert warning["text"].startswith("wandb 99.0 does not fit")
    source = "sys.path.insert(0, 'site'); os.environ['_RANKGUARD_WANDB'] = 'runs'; import wandb"
    job = box.run(source, "--each").expect(0)
    assert job.record["adapter_problems"]["wandb"].startswith("wandb 99.0: AttributeError")
    assert "wandb 99.0" in box.call("rankguard", "report").out
