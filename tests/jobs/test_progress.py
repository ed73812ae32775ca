"""A program's output as its progress, and the evidence that TERM and a crash leave."""

import signal
from pathlib import Path

import pytest

from harness import until

WATCH = ("--each", "--stall-timeout", "2")
PRINTS = "import time\nfor step in range(25): print('step', step), time.sleep(0.2)\n"


@pytest.mark.parametrize("form", ["alone", "local", "inside"])
def test_a_program_that_prints_is_not_stalled_though_it_never_flushes(box, form):
    job = box.run(None, *WATCH, form=form, command=["python", "-c", PRINTS + "time.sleep(999)"])
    assert "step 24" in job.out and "judging by output" in job.expect(123, "stall").err


def test_writing_a_file_is_not_output(box):
    script = "while :; do echo >>file; sleep 0.1; done"
    argv = ["bash", "-o", "pipefail", "-c", '"$@" | cat', "-", "rankguard", *WATCH]
    box.call(*argv, "sh", "-c", script).expect(123, "stall")


def test_a_batch_that_prints_is_not_stalled(box):
    source = "rankguard.connect().run(lambda: [(print(n), time.sleep(0.2)) for n in range(25)])"
    box.run(source, "--stall-timeout", "2").expect(0)


def test_a_program_that_heartbeats_is_judged_by_that_alone(box):
    source = "rankguard.heartbeat()\nwhile True: print('alive'), time.sleep(0.1)"
    assert "judging by heartbeats" in box.run(source, *WATCH).expect(123, "stall").err


def test_what_it_prints_before_its_first_heartbeat_does_not_end_its_start_timeout(box):
    source = "print('loading'), time.sleep(4), rankguard.heartbeat()"
    box.run(source, *WATCH, "--stall-start-timeout", "1h").expect(0)


@pytest.mark.parametrize("end", ["\\n", "\\r"])
def test_only_lines_that_match_the_pattern_count(box, end):
    source = f"""
        for step in range(10**9):
            words = ("lo", "ss=1{end}") if step < 25 else ("ali", "ve{end}")
            for word in words: os.write(2, word.encode()), time.sleep(0.1)
            rankguard.heartbeat(), step == 24 and mark("done")
        """
    job = box.run(source, *WATCH, "--progress-pattern", r"^loss=\d$").expect(123, "stall")
    assert box.has("done") and "judging by matching lines" in job.err


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: os._exit(0)"])
@pytest.mark.parametrize("each", [True, False])
def test_term_keeps_the_stacks_of_that_moment(box, handler, each):
    source = f"""
        signal.signal(signal.SIGTERM, {handler})
        def stuck_here(): mark(f"up{{me()}}"), hang()
        stuck_here() if {each} else rankguard.connect().run(stuck_here)
        """
    job = box.start(source, *["--each"] * each, "--shutdown-grace", "0.5")
    box.marked("up0"), box.marked("up1")
    job.signal(signal.SIGTERM)
    kept = Path(job.finish().expect(143, "signal").record["stacks"]).read_text()
    assert kept.count("in stuck_here") == 2 and "at SIGTERM" in kept


@pytest.mark.parametrize(
    "first", ["", "signal.signal(15, lambda *_: mark('told')), mark('up0'), await_file('told')"]
)
def test_term_does_not_wait_for_a_rank_that_it_has_stranded_in_mpi_finalize(mpi, first):
    source = f"""
        import atexit
        barrier()
        if me(): mark("up1"), hang()
        {first}
        atexit.register(mark, "up0")
        """
    job = mpi.start(source, "--each")
    mpi.marked("up0"), mpi.marked("up1")
    job.signal(signal.SIGTERM)
    assert not job.finish().expect(143, "signal").record["later_causes"]


@pytest.mark.parametrize(
    ("crash", "code"),
    [("ctypes.string_at(0)", 139), ("os.abort()", 134), ("os.kill(os.getpid(), 7)", 135)],
)
def test_a_python_that_crashes_has_its_stack_in_the_summary(box, crash, code):
    source = f"""
        import ctypes, threading
        def fragile(): {crash}
        for _ in range(5): threading.Thread(target=hang, daemon=True).start()
        fragile() if me() else hang()
        """
    job = box.run(source, "--each").expect(code, "task-failed", rank=1)
    assert any(line.endswith("in fragile") for line in job.said)
    assert "FAULTHANDLER" not in job.err and not any("in hang" in line for line in job.said)


def test_so_has_an_mpi_rank_behind_a_wrapper_and_its_library_still_speaks(mpi):
    mpi.write("import ctypes\ndef fragile(): ctypes.string_at(0)\nbarrier(), me() and fragile()")
    job = mpi.run(None, "--each", command=["bash", "-c", "python task.py; exit $?"])
    assert any(line.endswith("in fragile") for line in job.expect(139, "task-failed", 1).said)
    assert mpi.build == "mpich" or "Process received signal" in job.err


def test_so_has_a_server(box):
    source = "import ctypes\ndef fragile(): me() and ctypes.string_at(0)\n"
    job = box.run(source + "rankguard.connect().run(fragile)").expect(139, "rank-died", rank=1)
    assert "in fragile" in job.err


def test_faulthandler_stays_the_programs_own_and_children_crash_in_silence(box):
    source = """
        import ctypes, faulthandler
        assert not faulthandler.is_enabled()
        os.waitpid(os.fork() or os.abort(), 0)
        subprocess.run([sys.executable, "-c", "import os; os.abort()"])
        faulthandler.enable(open("mine", "w"))
        assert faulthandler.is_enabled()
        ctypes.string_at(0)
        """
    job = box.run(source, "--each", form="alone").expect(139, "task-failed")
    assert "Fatal" not in job.err and "Segmentation fault" in (box.dir / "mine").read_text()


def test_status_watch_shows_rates_and_gpus_until_the_job_ends(box, gpus):
    source = """
        if me(): open("gpus/1.users", "w").write(f"{os.getpid()} {300 << 20}"), mark("up")
        step = 0
        while not os.path.exists("go"): rankguard.should_stop(step := step + 1), time.sleep(0.1)
        """
    job = box.start(source, "--each")
    box.marked("up")
    watch = box.spawn(["rankguard", "status", "--watch"])

    def is_complete(line):
        return line.startswith("1 ") and "/s " in line and line.endswith("87%  300 MiB")

    until(lambda: any(map(is_complete, watch.out.splitlines())), "a rate and the GPU")
    (box.dir / "go").touch()
    assert watch.finish().code == 0 and watch.out.endswith("has ended: FINISHED\n")
    assert "RATE" in watch.out and "progress is judged by heartbeats" in watch.out
    job.finish().expect(0)
