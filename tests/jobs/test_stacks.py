"""Stacks are read from outside: they are true, and asking for one changes nothing."""

import json
import os
import re
import shutil
import signal
import textwrap

import psutil
import pytest

from harness import until, venv
from rankguard_launcher.system import elf

PYTHONS = {
    "oldest": venv("oldest") / "python",
    "usual": venv("mpich") / "python",
    "newest": venv("newest") / "python",
    "distribution": "/usr/bin/python3",  # on Debian, with no libpython and at a fixed address
}
# Each thread writes down its own stack, as Python sees it, on the line where it then waits.
WITNESS = """
    import json, os, sys, threading, traceback
    gate = threading.Lock()
    gate.acquire()
    def testify(name):
        stack = traceback.extract_stack(sys._getframe(1))
        with open("draft" + name, "w") as file:
            json.dump([(frame.filename, frame.lineno, frame.name) for frame in stack], file)
        os.rename("draft" + name, name)
    def wait(name): testify(name), gate.acquire()
    def généré(name):
        yield (
            wait(name)
        )
    class Model:
        def __init__(self, name):
            for _ in range(2):
                try:
                    [list(généré(name)) for _ in "a"]
                finally:
                    pass
    far = "def 訓練(name):" + "\\n" * 400 + "    sorted([name], key=Model if name else int)"
    exec(compile(far, "🚀.py", "exec"))
    class Warm:
        def __init__(self, name):
            if name: 訓練(name)
    def build(name): Warm(name)
    for _ in range(200): build("")
    threading.Thread(target=build, args=["other"], daemon=True).start()
    build("main")
    """
CHURN = """
    import os, sys, threading
    def dive(depth): return dive(depth - 1) if depth else sum(n for n in range(20))
    def churn():
        threads = [threading.Thread(target=dive, args=[150]) for _ in range(16)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        dive(30)
    open("up" + os.environ["RANK"], "w").write("0")
    while not os.path.exists("go"): churn()
    """


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.tools] * (name != "usual")) for name in PYTHONS]
)
def python(request):
    return PYTHONS[request.param]


def plain(box, source):
    """A program that needs nothing installed."""
    (box.dir / "plain.py").write_text(textwrap.dedent(source))
    return "plain.py"


def stacks(box):
    return box.call("rankguard", "stacks").out


def showing(box, *parts):
    """The stacks, once the job has got that far."""
    return until(lambda: all(map((out := stacks(box)).__contains__, parts)) and out, parts)


def end(job):
    job.signal(signal.SIGTERM)
    job.finish().expect(143, "signal")


def test_every_frame_is_as_python_itself_has_it_even_when_stopped_and_isolated(box, python):
    job = box.start(None, "--each", form="alone", command=[python, "-I", plain(box, WITNESS)])
    expected = "== rank 0 ==\n" + "\n".join(
        f"{title} thread (most recent call last):\n"
        + "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in frames)
        for title, frames in [("main", box.marked("main")), ("another", box.marked("other"))]
    )
    showing(box, expected)
    (rank,) = [process for process in job.survivors() if process.cmdline()[1:2] == ["-I"]]
    rank.suspend()
    until(lambda: rank.status() == psutil.STATUS_STOPPED)
    assert stacks(box) == expected and rank.status() == psutil.STATUS_STOPPED
    end(job)


def test_the_exception_that_a_thread_is_handling_is_shown_with_where_it_was_raised(box, python):
    (box.dir / "task.py").write_text(
        "import contextlib, time\n"
        "def load(): raise OSError(2, 'no shård')\n"
        "@contextlib.contextmanager\n"
        "def synced():\n"
        "    try: yield\n"
        "    finally: open('up', 'w').write('0'), time.sleep(999)\n"
        "with synced(): load()\n"
    )
    job = box.start(None, "--each", n=1, command=[python, "task.py"])
    until(lambda: box.has("up"))
    handled = box.call("rankguard", "stacks").out.partition("while handling ")[2].splitlines()
    assert handled[0].startswith("FileNotFoundError: no shård, raised at")
    assert [line for line in handled if line][-1].endswith('task.py", line 2 in load')
    job.signal(15), job.finish()


def test_asking_again_and_again_while_threads_come_and_go_has_no_effect(box, python):
    job = box.start(None, "--each", command=[python, plain(box, CHURN)])
    until(lambda: box.has("up0") and box.has("up1"))
    ask = """
        import json
        from rankguard_launcher.commands import jobs
        from rankguard_launcher.model.protocol import Query
        folder = os.environ["XDG_STATE_HOME"] + "/rankguard"
        job = jobs.find(folder, None, live=True)
        views = [jobs.ask(folder, job, Query(stacks=True)) for _ in range(40)]
        print(json.dumps([rank.get("stack", "") for view in views for rank in view["ranks"]]))
        """
    asking = box.call("python", box.write(ask))
    (box.dir / "go").touch()
    assert job.finish().expect(0).err == "" and asking.err == ""
    mains = [stack.partition("\n\n")[0] for stack in json.loads(asking.out)]
    whole = [main for main in mains if main.startswith("main") and "\n  ...\n" not in main + "\n"]
    assert whole and all(main.split("\n")[1].endswith("in <module>") for main in whole)


def test_a_system_call_is_not_interrupted_and_a_reused_descriptor_is_not_written_to(box):
    source = """
        import ctypes, threading
        os.closerange(3, 64)
        files = [open(f"file{number}", "w") for number in range(16)]
        reading, writing = os.pipe()
        threading.Thread(target=lambda: (await_file("go"), os.write(writing, b"!"))).start()
        def in_poll(): return ctypes.CDLL(None).poll((ctypes.c_int * 2)(reading, 1), 1, -1)
        print(mark("up") or in_poll())
        """
    job = box.start(source, "--each", form="alone")
    box.marked("up")
    for _ in range(2):
        showing(box, "in in_poll")
    (box.dir / "go").touch()
    assert job.finish().expect(0).out == "1\n"
    assert {path.read_text() for path in box.dir.glob("file*")} == {""}


def test_a_deep_stack_and_a_crowd_of_threads_are_cut_short(box):
    source = """
        import threading
        def dive(depth): dive(depth - 1) if depth else threading.Event().wait()
        for _ in range(200): threading.Thread(target=dive, args=[500], daemon=True).start()
        mark("up"), dive(500)
        """
    job = box.start(source, "--each", form="alone")
    box.marked("up")
    out = showing(box, "main thread (most recent call last):\n  ...\n", "and more threads")
    assert len(out) < 100_000 and out.partition("\n\n")[0].count("  File ") == 100
    end(job)


@pytest.mark.torch
@pytest.mark.long
def test_the_trainers_of_an_inner_launcher_are_shown_by_their_own_ranks(box):
    source = """
        def odd_one_out(): await_file("go")
        mark("up" + os.environ["RANK"])
        odd_one_out() if os.environ["RANK"] == "1" else await_file("go")
        """
    torchrun = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3"]
    job = box.start(None, "--each", form="alone", command=[*torchrun, box.write(source)])
    for rank in range(3):
        box.marked(f"up{rank}")
    out = showing(box, "-- inner ranks 0,2 --", "in odd_one_out")
    titles = re.findall(r"(?m)^(?:==|--) (.*) (?:==|--)$", out)
    assert titles == ["rank 0", "inner rank 1", "inner ranks 0,2", "their launcher"]
    assert "in odd_one_out" in out.partition("\n\n")[0]
    (box.dir / "go").touch()
    job.finish().expect(0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_scripts_workers_stay_out_of_the_comparison(box, method):
    source = f"""
        import multiprocessing
        def load(name): mark(name), await_file("go")
        def train(): await_file("go")
        if __name__ == "__main__":
            os.environ["WORLD_SIZE"] = "8"
            context = multiprocessing.get_context("{method}")
            context.Process(target=load, args=[f"up{{me()}}"]).start(), train()
        """
    job = box.start(source, "--each")
    box.marked("up0"), box.marked("up1")
    out = showing(box, "== ranks 0-1 ==", "in train")
    assert "in load" not in out and "inner" not in out
    (box.dir / "go").touch()
    job.finish().expect(0)


def test_a_python_that_cannot_be_read_is_shown_by_its_state_with_the_reason(box):
    shutil.copy(shutil.which("sleep"), box.dir / "pypy3")
    job = box.start(None, "--each", form="alone", command=["./pypy3", "999"])
    showing(box, "no Python stack (it is not CPython", "pypy3: sleeping")
    end(job)


def test_a_process_that_forbids_reading_is_shown_by_its_state_with_the_reason(box):
    source = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0), mark('up'), hang()"
    powerless = ["setpriv", "--bounding-set", "-sys_ptrace"] if os.geteuid() == 0 else []
    job = box.spawn([*powerless, "rankguard", "--each", "python", box.write(source)])
    box.marked("up")
    showing(
        box, "no Python stack (rankguard is not allowed to read its memory)", "python: sleeping"
    )
    end(job)


def test_only_an_elf_file_has_libraries_and_symbols(tmp_path):
    program = shutil.which("sleep")
    assert "libc.so.6" in elf.read(program).needed()
    assert "__libc_start_main" in elf.read(program).undefined()
    assert elf.read(program).address("__libc_start_main", 0) is None
    with open(program, "rb") as file:
        (tmp_path / "cut").write_bytes(file.read(1000))
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "cut", tmp_path / "pipe", tmp_path / "none", tmp_path, __file__):
        assert elf.read(str(path)) == elf.Elf()
