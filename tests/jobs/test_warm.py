"""--warm: a standby becomes the rank, and the program cannot tell."""

import os
import signal
import textwrap

import psutil
import pytest

from harness import ROOT, until

WARM = ("--each", "--max-restarts", "2", "--warm")
RESUMER = ["python", ROOT / "scripts/benchmarks/resumer.py"]
# The first attempt fails when the test says so.
FAIL_ONCE = """
import os, time
if os.environ["RANKGUARD_ATTEMPT"] == "1":
    open("up" + os.environ["RANK"], "w")
    while not os.path.exists("go"): time.sleep(0.01)
    raise SystemExit(3)
"""


def run(box, source, *, form="local", n=1, command=("python", "job.py"), loads=2, **libraries):
    """Each library notes its loads. The first attempt fails once `lib` has had `loads` of them."""
    (folder := box.dir / "site-packages").mkdir()
    for name, text in libraries.items():
        note = f"import os\nwith open('loads.{name}', 'a') as file: print(os.getpid(), file=file)\n"
        (folder / f"{name}.py").write_text(note + textwrap.dedent(text))
    before, _, after = textwrap.dedent(source).partition("FAIL_ONCE")
    (box.dir / "job.py").write_text(before + FAIL_ONCE + after)
    job = box.start(None, *WARM, n=n, form=form, command=command, env={"PYTHONPATH": str(folder)})
    until(lambda: all(box.has(f"up{rank}") for rank in range(n)))
    until(lambda: len(loaded(box)) >= loads * n, "the standbys")
    (box.dir / "go").touch()
    return job.finish().expect(0)


def loaded(box, name="lib"):
    return (box.dir / f"loads.{name}").read_text().split() if box.has(f"loads.{name}") else []


def cold_because(job):
    attempt = job.record["attempts"][1]
    assert attempt["warm"] == (attempt["cold_because"] is None)
    return attempt["cold_because"]


@pytest.mark.parametrize("form", ["local", "inside", "front"])
def test_the_standby_is_the_next_rank_with_its_variables_output_and_priority(mpi, form):
    source = """
        import os, sys
        print("before", "lib" in sys.modules, os.environ.get("SET_BY_LIB"))
        import lib
        FAIL_ONCE
        names = "RANK", "RANKGUARD_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
        assert lib.SEEN == [os.environ[name] for name in names] and lib.SEEN[1:3] == ["2", "1"]
        assert os.environ["SET_BY_LIB"] and os.sched_getscheduler(0) == os.SCHED_OTHER
        assert open("/proc/self/oom_score_adj").read() != "1000\\n"
        print("done")
        """
    library = """
        names = "RANK", "RANKGUARD_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
        SEEN = [os.environ[name] for name in names]
        os.environ["SET_BY_LIB"] = "yes"
        print("loading")
        """
    job = run(mpi, source, form=form, n=2, lib=library)
    assert cold_because(job) is None
    assert (
        sorted(job.out.splitlines()) == ["before False None"] * 4 + ["done"] * 2 + ["loading"] * 4
    )


@pytest.mark.parametrize("build", ["oldest", "newest"])
@pytest.mark.tools
def test_on_other_pythons_and_with_input(box, build):
    box.build = build
    job = run(box, "import lib\nFAIL_ONCE\nimport sys; print(repr(sys.stdin.read()))", lib="")
    assert cold_because(job) is None and job.out == "''\n"


def test_none_of_the_users_code_runs_ahead(box):
    (box.dir / "mine.py").write_text(
        "import os\nprint('mine', os.environ['RANKGUARD_ATTEMPT'])\nimport lib"
    )
    job = run(box, "import mine\nprint(__name__)\nFAIL_ONCE", lib="")
    assert job.out == "mine 1\n__main__\nmine 2\n__main__\n" and cold_because(job) is None


def test_a_variable_that_the_script_sets_first_is_seen_by_the_library(box):
    source = "import os\nos.environ['MODE'] = 'fast'\nimport lib\nFAIL_ONCE\nprint(lib.MODE)"
    job = run(box, source, lib="MODE = os.environ.get('MODE')")
    assert job.out == "fast\n" and "lib may read MODE, which the program sets" in cold_because(job)


def test_one_that_the_library_does_not_read_costs_nothing(box):
    job = run(box, "import os\nos.environ['MODE'] = 'fast'\nimport lib\nFAIL_ONCE", lib="")
    assert cold_because(job) is None


def test_one_that_only_a_later_attempt_sets_makes_it_start_again(box):
    source = """
        import os
        if os.path.exists("go"): os.environ["MODE"] = "resume"
        import lib
        FAIL_ONCE
        print(lib.MODE)
        """
    job = run(box, source, lib="MODE = os.environ.get('MODE')")
    assert job.out == "resume\n" and "has set MODE before lib" in cold_because(job)


def test_native_code_may_read_any_variable(box):
    source = """
        import lib, os
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        import numpy
        FAIL_ONCE
        print(len(os.listdir("/proc/self/task")))
        """
    job = run(box, source, loads=3, lib="")
    assert job.out == "1\n" and "numpy may read OPENBLAS_NUM_THREADS" in cold_because(job)


@pytest.mark.parametrize(
    ("library", "why"),
    [
        ("import socket; PORT = socket.create_server(('127.0.0.1', 0))", "opens socket"),
        (
            "import _thread, time; _thread.start_new_thread(time.sleep, (99,)); time.sleep(0.2)",
            "thread",
        ),
        ("assert not os.path.exists('up0') or os.path.exists('go')", "raised AssertionError"),
    ],
)
def test_a_library_that_does_more_than_load_is_left_to_the_program(box, library, why):
    job = run(box, "import lib, other\nFAIL_ONCE", loads=3, lib="", other=library)
    assert why in cold_because(job)


def test_so_is_one_that_imports_the_users_code(box):
    (box.dir / "plugin.py").write_text("print('plugin')")
    job = run(box, "import lib, other\nFAIL_ONCE", lib="", other="import plugin")
    assert job.out == "plugin\n" * 2 and "other imports plugin" in cold_because(job)


@pytest.mark.parametrize(
    "command",
    [("sh", "-c", "echo wrapper; exec python job.py"), ("python", "-S", "job.py")],
)
def test_what_cannot_be_held_starts_cold(box, command):
    job = run(box, "import lib, time\ntime.sleep(1.5)\nFAIL_ONCE", command=command, loads=1, lib="")
    assert "does not start Python" in cold_because(job) and len(loaded(box)) == 2


def test_so_does_an_mpi_program(mpi):
    job = run(mpi, "import lib\nfrom mpi4py import MPI\nFAIL_ONCE", n=2, loads=1, lib="")
    assert cold_because(job) == "the program uses MPI"


@pytest.mark.parametrize("ending", ["success", "standby", "term", "front", "supervisor"])
def test_a_standby_is_never_left_and_its_death_is_not_the_jobs(box, ending):
    job = box.start("import numpy; mark('up'), await_file('go')", *WARM, n=1)
    rank = psutil.Process(box.marked("up")["pid"])
    (standby,) = until(lambda: [each for each in rank.parent().children() if each != rank])
    until(lambda: os.sched_getscheduler(standby.pid) != os.SCHED_OTHER)
    victims = {"standby": standby, "front": job.process, "supervisor": rank.parent()}
    victims[ending].kill() if ending in victims else None
    job.signal(signal.SIGTERM) if ending == "term" else (box.dir / "go").touch()
    job.finish(linger=30 * (ending == "front"))
    assert ending not in ("success", "standby") or len(job.expect(0).record["attempts"]) == 1


def test_a_victim_keeps_its_files_and_its_exit_handlers(box):
    source = """
        import atexit, gzip
        if os.environ["RANKGUARD_ATTEMPT"] == "1":
            cycle = [open("plain", "w"), gzip.open("packed", "wt")]
            for file in cycle: file.write("kept")
            cycle.append(cycle), atexit.register(mark, "handled")
            raise ConnectionResetError
        assert open("plain").read() == gzip.open("packed", "rt").read() == "kept"
        """
    box.run(source, *WARM, n=1).expect(0)
    assert box.has("handled")


@pytest.mark.alone
@pytest.mark.torch
def test_after_a_kill_and_a_hang_the_weights_are_those_of_an_undisturbed_run(box):
    def trainer():
        lines = (box.dir / "steps.1").read_text().split("\n")[:-1] if box.has("steps.1") else []
        return int(lines[-1].split()[1]) if lines else None

    command = [*RESUMER, "--steps", "300", "--save-every", "7"]
    undisturbed = box.run(None, "--each", command=[*command, "--pause", "0"]).expect(0).out
    (box.dir / "checkpoint").unlink(), (box.dir / "steps.1").unlink()
    job = box.start(
        None, *WARM, "--stall-timeout", "6", "--stall-start-timeout", "80", command=command
    )
    first = psutil.Process(until(trainer))
    until(lambda: len(first.parent().children()) > 1, "the standby")
    first.kill()
    os.kill(until(lambda: trainer() != first.pid and trainer()), signal.SIGSTOP)
    attempts = job.finish().expect(0).record["attempts"]
    assert [attempt["exit_code"] for attempt in attempts] == [137, 123, 0] and attempts[2]["warm"]
    assert job.out == undisturbed and undisturbed.startswith("weights ")
