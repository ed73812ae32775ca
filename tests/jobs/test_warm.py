"""--warm: a standby becomes the rank, and neither the program nor the live attempt can tell."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import standbys
from harness import AS_TYPED, ROOT, until, without_gloos_lines
from standbys import cold_because, install, restart, run, start, waiting
from tiers import has_pytorch

WARM = ("--each", "--max-restarts", "2", "--warm")
RESUMER = ["python", ROOT / "scripts/benchmarks/resumer.py"]
# A library that knows whether it was loaded by a standby.
AHEAD = """
import os
IS_AHEAD = "TracerPid:\\t0" not in open("/proc/self/status").read()
"""
LIBC = "import ctypes; libc = ctypes.CDLL(None)\n"


def shell(box, line):
    subprocess.run(line, shell=True, cwd=box.dir, check=True)


@pytest.mark.parametrize("form", ["local", "inside", "front"])
def test_the_standby_is_the_next_rank_with_its_variables_output_and_priority(mpi, form):
    source = """
        import os, sys
        import lib
        FAIL_ONCE
        names = "RANK", "RANKGUARD_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
        assert lib.SEEN == [os.environ[name] for name in names] and lib.SEEN[1:3] == ["2", "1"]
        assert os.environ["SET_BY_LIB"] and os.sched_getscheduler(0) == os.SCHED_OTHER
        assert open("/proc/self/oom_score_adj").read() != "1000\\n"
        assert lib.IS_AHEAD and "TracerPid:\\t0" in open("/proc/self/status").read()
        assert sys.gettrace() is None and type(__import__) is type(len)
        print("done")
        """
    library = """
names = "RANK", "RANKGUARD_ATTEMPT", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"
SEEN = [os.environ[name] for name in names]
os.environ["SET_BY_LIB"] = "yes"
print("loading")
"""
    install(mpi, lib=AHEAD + library)
    job = run(mpi, source, "--each", form=form, n=2)
    assert cold_because(job) is None
    assert sorted(job.out.splitlines()) == ["done"] * 2 + ["loading"] * 4


@pytest.mark.parametrize("form", ["inside", "front"])
def test_a_job_with_no_flag_is_warm_too(box, form):
    install(box, lib=AHEAD)
    source = "import lib\nFAIL_ONCE\nprint(lib.IS_AHEAD, 'RANK' in os.environ)"
    job = run(box, source, form=form, n=2)
    assert cold_because(job) is None and job.out == "True False\n" * 2


@pytest.mark.parametrize("build", ["oldest", "newest"])
@pytest.mark.tools
def test_on_other_pythons_and_with_input(box, build):
    box.build = build
    install(box, lib=AHEAD + "import ctypes, tempfile; tempfile.gettempdir()", late=AHEAD)
    (box.dir / "mine.py").write_text("import sys, lib\nprint('mine')\nimport late")
    source = """
        '''A docstring.'''
        try: import missing
        except ImportError: missing = None
        import mine
        FAIL_ONCE
        print(repr(mine.sys.stdin.read()), mine.lib.IS_AHEAD, mine.late.IS_AHEAD)
        """
    job = run(box, source)
    assert cold_because(job) is None and job.out == "mine\nmine\n'' True False\n"


@pytest.mark.parametrize("how", ["script", "module", "package", "text", "console script"])
def test_only_the_imports_before_the_first_other_statement_run_ahead(box, how):
    install(box, first=AHEAD, second=AHEAD, third=AHEAD)
    (box.dir / "quiet.py").write_text('"""Only imports."""\nimport second\nLIMIT = 3')
    source = """
        import first, quiet, sys
        print(__name__, flush=True); import third
        FAIL_ONCE
        print(first.IS_AHEAD, quiet.second.IS_AHEAD, third.IS_AHEAD)
        """
    (box.dir / "pack").mkdir()
    (box.dir / "pack/__init__.py").write_text("import first")
    (box.dir / "pack/__main__.py").symlink_to("../job.py")
    (box.dir / "tool").symlink_to("job.py")
    command = {
        "script": ["python", "job.py"],
        "module": ["python", "-m", "job"],
        "package": ["python", "-m", "pack"],
        "text": ["python", "-c", "import first, quiet\nexec(open('job.py').read())"],
        "console script": ["./tool"],
    }[how]
    (box.dir / "job.py").touch(0o755)
    job = run(box, f"#!{sys.executable}" + source.replace("\n        ", "\n"), command=command)
    assert job.out == "__main__\n__main__\nTrue True False\n" and cold_because(job) is None


def test_the_users_modules_run_in_their_turn_even_if_a_library_imports_them(box):
    install(box, lib=AHEAD + "import plugin\nprint('lib')")
    (box.dir / "plugin.py").write_text("import time\nAT = time.time()\nprint('plugin')")
    source = """
        import lib
        FAIL_ONCE
        print(lib.IS_AHEAD, lib.plugin.AT > float(open("failed").read()))
        """
    job = run(box, source, meanwhile=lambda: shell(box, "date +%s.%N >failed"))
    assert job.out == "plugin\nlib\n" * 2 + "True True\n"


def test_what_the_script_does_before_an_import_reaches_the_library(box):
    library = "import logging, os\nlogging.warning(os.environ.get('MODE'))"
    install(box, first=AHEAD, lib=library)
    source = """
        import first, logging, os
        logging.basicConfig(filename="log", format="%(message)s")
        if os.path.exists("go"): os.environ["MODE"] = "resume"
        import lib
        logging.warning(f"script {first.IS_AHEAD}")
        FAIL_ONCE
        """
    job = run(box, source)
    assert (box.dir / "log").read_text() == "None\nscript False\nresume\nscript True\n"
    assert cold_because(job) is None


def test_a_variable_that_one_rank_sets_on_resume_starts_nothing_over(box):
    source = """
        import os
        open(f"began.{os.environ['RANK']}", "a").write(".")
        if os.path.exists("go"): os.environ["MODE"] = "resume"
        if os.environ["RANK"] == "0": import yaml
        FAIL_ONCE
        """
    assert cold_because(run(box, source, n=2)) is None
    assert [path.read_text() for path in box.dir.glob("began.*")] == ["..", ".."]


def test_a_library_may_replace_streams_set_handlers_and_load_lazily(box):
    library = """
import atexit, importlib.util, signal, sys
class Loud:
    def write(self, text): return os.write(1, text.upper().encode())
    def flush(self): pass
os.write(2, b"one\\n"), os.write(1, b"two\\n")
sys.stdout = Loud()
atexit.register(print, "exit")
signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
spec = importlib.util.find_spec("lazy")
spec.loader = importlib.util.LazyLoader(spec.loader)
lazy = sys.modules["lazy"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(lazy)
"""
    install(box, lib=AHEAD + library, lazy="print('lazy'); VALUE = 7")
    job = start(box, "import lib\nFAIL_ONCE\nprint(lib.IS_AHEAD), print(lib.lazy.VALUE)")
    waiting(job)[0].send_signal(signal.SIGUSR1)  # as Slurm does to every process
    assert (job.out, job.err) == ("two\n", "one\n")
    assert restart(job).out == "two\nEXIT\ntwo\nTRUE\nLAZY\n7\nEXIT\n"
    assert job.err.count("one\n") == 2 and cold_because(job) is None


def test_a_library_sees_the_kind_of_streams_and_the_processors_that_the_rank_has(box):
    look = "[(os.isatty(n), os.fstat(n).st_mode >> 12) for n in range(3)], os.sched_getaffinity(0)"
    install(box, lib=f"{AHEAD}SEEN = {look}")
    source = f"import lib\nFAIL_ONCE\nassert lib.IS_AHEAD and lib.SEEN == ({look}) and os.isatty(1)"
    far, near = os.openpty()
    try:
        assert cold_because(run(box, source, "--bind", "core", stdout=near)) is None
    finally:
        os.close(far), os.close(near)


def case(name, *values, repeat=False):
    return pytest.param(*values, id=name, marks=[pytest.mark.repeat] * repeat)


@pytest.mark.parametrize(
    ("library", "why"),
    [
        case("log", "log = open('kept', 'w'); print('live', file=log, flush=True)", "writes kept"),
        case("native", LIBC + "libc.close(libc.open(b'kept', 0o1101, 0o644))", "writes kept"),
        case("lock", "open('kept', 'x').close(); os.remove('kept')", "writes kept"),
        case("folder", "import tempfile; TOP = tempfile.TemporaryDirectory()", "makes the folder"),
        case("process", "os.system('echo $RANKGUARD_ATTEMPT >kept')", "starts a process"),
        case("gpu", "open('/dev/full', 'r+b')  # as CUDA opens its own", "/dev/full"),
        case("port", "import socket; S = socket.create_server(('127.0.0.1', 0))", "listen"),
        case("thread", "import threading as t; "
             "t.Thread(target=t.Event().wait, daemon=True).start()", "starts a thread"),
        case("clock", "import time; BEGAN = time.time()", "keeps the time of day in lib.BEGAN"),
        case("flock", "import fcntl; fcntl.flock(open(__file__), 1)", "flock", repeat=True),
        case("input", "os.read(0, 1)", "uses descriptor 0", repeat=True),
        case("alarm", "import signal; signal.alarm(999)", "system call", repeat=True),
        case("chatter", "print('x' * 99_000)", "prints too much", repeat=True),
        case("database", "import sqlite3; sqlite3.connect('kept').execute('vacuum')", "writes",
             repeat=True),
    ],
)  # fmt: skip
def test_a_library_that_does_more_than_load_is_stopped_first_and_left_to_the_rank(
    box, library, why
):
    def files():
        paths = [*box.dir.glob("kept"), *box.dir.glob("tmp/*")]
        return {path: path.stat().st_ctime_ns for path in paths}

    install(box, first=AHEAD, lib=AHEAD + library)
    source = """
        import first, lib
        import glob, os
        if not os.path.exists("go"):
            paths = glob.glob(os.getcwd() + "/kept") + glob.glob(os.getcwd() + "/tmp/*")
            open("as-left", "w").write(repr({p: os.stat(p).st_ctime_ns for p in paths}))
        FAIL_ONCE
        assert first.IS_AHEAD and not lib.IS_AHEAD
        """
    job = start(box, source)
    waiting(job)
    assert {str(p): at for p, at in files().items()} == eval((box.dir / "as-left").read_text())
    assert why in cold_because(restart(job)) and cold_because(job).startswith("rank 0: lib ")


@pytest.mark.parametrize(
    ("reading", "change", "result"),
    [
        case("file", "open('saves/1').read()", "printf new >saves/1", "new"),
        case("listing", "max(os.listdir('saves'))", "touch saves/2", "2"),
        case("script's folder", "'late' in os.listdir()", "touch late", "True"),
        case("absent", "os.path.exists('late')", "touch late", "True"),
        case("native", "libc.access(b'saves/1', 0)", "rm saves/1", "-1"),
        case("shadowed", "__import__('colorsys').__doc__[:4]", "echo '\"mine\"' >colorsys.py",
             "mine"),
        case("size", "os.stat('saves/1').st_size", "echo >>saves/1", "4", repeat=True),
        case("link", "os.readlink('last')", "ln -sfn saves/2 last", "saves/2", repeat=True),
        case("code", "1", "echo VALUE = 2 >>site-packages/lib.py", "2", repeat=True),
        case("script", "1", "sed -i s/lib.VALUE/3/ job.py", "3", repeat=True),
    ],
)  # fmt: skip
def test_if_what_a_library_has_read_changes_the_rank_starts_cold(box, reading, change, result):
    shell(box, "mkdir saves; printf old >saves/1; ln -s saves/1 last")
    settings = "import signal; signal.signal(10, signal.SIG_IGN), os.umask(os.umask(0) + 1)\n"
    library = "import signal; WAS = signal.getsignal(10), os.environ.get('SET')\n"
    library += f"{settings}os.environ['SET'] = 'yes'\nVALUE = {reading}\n"
    install(box, lib=AHEAD + LIBC + library)
    source = """
        import lib
        print(lib.WAS, lib.os.umask(0o22))
        FAIL_ONCE
        print(lib.VALUE, lib.IS_AHEAD)
        """
    job = run(box, source, meanwhile=lambda: shell(box, change))
    first, second, last = job.out.splitlines()
    assert first == second and last == f"{result} False"
    assert "has changed since a standby read it" in cold_because(job)


def test_checkpoints_beside_the_script_or_in_the_working_folder_cost_nothing(box):
    library = "import importlib.metadata as m, sys; m.entry_points(group='none')"
    install(box, lib=AHEAD + library)
    shell(box, "mkdir -p code/deep; touch job.py; ln job.py code/deep/job.py")
    job = start(
        box, "import lib\nFAIL_ONCE\nprint(lib.IS_AHEAD)", command=["python", "code/deep/job.py"]
    )
    waiting(job)
    shell(box, "touch checkpoint code/checkpoint code/deep/checkpoint tmp/scratch")
    assert restart(job).out == "True\n" and cold_because(job) is None


def test_standbys_stop_before_a_library_whose_input_keeps_changing(box):
    install(box, first=AHEAD, lib="import os; SAVES = os.listdir('saves')")
    source = """
        import first, lib, os, time
        attempt = os.environ["RANKGUARD_ATTEMPT"]
        print(first.IS_AHEAD, len(lib.SAVES))
        open("up.1", "w")
        while attempt != "4" and not os.path.exists(f"saves/{attempt}"): time.sleep(0.01)
        raise SystemExit(attempt != "4")
        """
    shell(box, "mkdir saves")
    job = start(box, source, "--max-restarts", "3")
    for attempt in (1, 2, 3):
        waiting(job, attempt=attempt + 1)
        shell(box, f"touch saves/{attempt}")
    assert job.finish().expect(0).out == "False 0\nFalse 1\nFalse 2\nTrue 3\n"


@pytest.mark.parametrize("ending", ["restart", "kill"])
def test_a_standby_that_is_still_loading(box, ending):
    library = """
import importlib.util, time
libc.prctl(15, b"loading")
while "TracerPid:\\t0" not in open("/proc/self/status").read():
    importlib.util.find_spec("missing"), time.sleep(0.01)
"""
    install(box, lib=AHEAD + LIBC + library)
    job = start(box, "import lib\nFAIL_ONCE\nprint(lib.IS_AHEAD)")
    (standby,) = until(lambda: standbys.of(job))
    until(lambda: standbys.hurry(job) or standby.name() == "loading")
    if ending == "kill":
        standby.kill()
        until(lambda: not standby.is_running())
        assert restart(job).out == "False\n" and "had died" in cold_because(job)
    else:  # on a busy machine it may not stop in time
        assert restart(job).out == f"{cold_because(job) is None}\n"


@pytest.mark.parametrize(
    "command",
    [("sh", "-c", "echo wrapper; exec python job.py"), ("python", "-S", "job.py")],
)
def test_what_cannot_be_held_starts_cold_and_says_so_at_the_start(box, command):
    job = start(box, "FAIL_ONCE", command=command)
    until(lambda: "--warm has no effect, because the command does not start Python" in job.err)
    assert not standbys.of(job) and "does not start Python" in cold_because(restart(job))


def test_so_does_an_mpi_program(mpi):
    job = start(mpi, "from mpi4py import MPI\nFAIL_ONCE", n=2)
    until(lambda: "--warm has no effect, because the program uses MPI" in job.err)
    assert cold_because(restart(job)) == "the program uses MPI"


@pytest.mark.parametrize("ending", ["success", "standby", "tracer", "term", "front", "supervisor"])
def test_a_standby_is_never_left_and_its_death_is_not_the_jobs(box, ending):
    job = box.start("mark('up'), await_file('go')", *WARM, n=1, env=AS_TYPED)
    rank = psutil.Process(box.marked("up")["pid"])
    (standby,) = until(lambda: standbys.of(job))
    until(lambda: os.sched_getscheduler(standby.pid) != os.SCHED_OTHER)
    (tracer,) = {*rank.parent().children()} - {rank, standby}
    victims = {"standby": standby, "tracer": tracer, "front": job.process}
    victims["supervisor"] = rank.parent()
    victims[ending].kill() if ending in victims else None
    job.signal(signal.SIGTERM) if ending == "term" else (box.dir / "go").touch()
    job.finish(linger=30 * (ending == "front"))
    if ending in ("success", "standby", "tracer"):
        assert len(job.expect(0).record["attempts"]) == 1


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


def test_a_victim_keeps_its_finalizers(box):
    source = """
        import zipfile
        if os.environ["RANKGUARD_ATTEMPT"] == "1":
            cycle = [zipfile.ZipFile("saved", "w")]
            cycle[0].writestr("name", "kept"), cycle.append(cycle)
            raise ConnectionResetError
        assert zipfile.ZipFile("saved").read("name") == b"kept"
        """
    box.run(source, *WARM, n=1).expect(0)


@pytest.mark.alone
@pytest.mark.torch
@pytest.mark.long
def test_after_a_kill_and_a_hang_the_weights_are_those_of_an_undisturbed_run(box):
    def trainer():
        lines = (box.dir / "steps.1").read_text().split("\n")[:-1] if box.has("steps.1") else []
        return int(lines[-1].split()[1]) if lines else None

    command = [*RESUMER, "--steps", "300", "--save-every", "7"]
    undisturbed = box.run(None, "--each", command=[*command, "--pause", "0"]).expect(0).out
    (box.dir / "checkpoint").unlink(), (box.dir / "steps.1").unlink()
    watch = "--stall-timeout", "6", "--stall-start-timeout", "80", "--stall-file", "steps.1"
    job = box.start(None, *WARM, *watch, command=command)
    first = psutil.Process(until(trainer))
    until(lambda: standbys.of(job), "the standby")
    first.kill()
    second = until(lambda: trainer() != first.pid and trainer())
    until(lambda: standbys.of(job, 3), "the next standby")
    os.kill(second, signal.SIGSTOP)
    standbys.waiting(job, n=2, attempt=3, meanwhile=(box.dir / "steps.1").touch)  # no stall yet
    attempts = job.finish().expect(0).record["attempts"]
    assert [attempt["exit_code"] for attempt in attempts] == [137, 123, 0]
    why = attempts[2]["cold_because"]  # on PyTorch 2.6, a standby cannot load its compiler
    assert attempts[2]["warm"] or ("_dynamo makes" in why and not has_pytorch("recent_torch")), why
    weights = without_gloos_lines(undisturbed)
    assert without_gloos_lines(job.out) == weights and weights.startswith("weights ")


def test_a_library_that_looks_for_a_shared_library_as_it_loads_is_still_warm(box):
    """PyTorch's CUDA builds do, and Python runs ldconfig for that."""
    install(box, lib=AHEAD + "import ctypes.util; LIBM = ctypes.util.find_library('m')")
    job = run(box, "import lib\nFAIL_ONCE\nprint(lib.IS_AHEAD, lib.LIBM)", "--each")
    assert cold_because(job) is None and job.out == "True libm.so.6\n"
