"""Stop notices, the stall watchdog and the probe."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import LONG, until

STEPS = """
    def train(first=0):
        import itertools, random
        for step in itertools.count(first):
            if rankguard.should_stop(step): return step
            barrier(), time.sleep(random.random() / 500)
            if step == first + 2: mark(f"up{me()}")
    """


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM])
@pytest.mark.parametrize("where", ["each", "thread", "batch"])
def test_a_signal_to_one_rank_stops_all_at_one_step(box, signum, where):
    ending = {
        "each": "log(train())",
        "thread": "import threading; threading.Thread(target=lambda: log(train())).start()",
        "batch": "rankguard.should_stop(); rankguard.connect().run(lambda: log(train()))",
    }
    flags = () if where == "batch" else ("--each",)
    job = box.start(STEPS + ending[where], *flags, *LONG, n=3)
    os.kill([box.marked(f"up{rank}") for rank in range(3)][1]["parent"], signum)
    job.finish().expect(*((143, "signal") if signum == signal.SIGTERM else (0, "notice")))
    assert len({(box.dir / f"log{rank}").read_text() for rank in range(3)}) == 1


@pytest.mark.parametrize(("first", "stop"), [(0, 10), (10, 20), (17, 20)])
def test_exit_every_steps_lets_a_resumed_job_go_on(box, first, stop):
    job = box.run(STEPS + f"print(train({first}))", "--each", "--exit-every-steps", "10")
    assert job.expect(0, "notice").out.replace("\n", "") == str(stop) * 2


def test_a_notice_is_passed_on_to_a_program_that_handles_it_behind_a_wrapper(box):
    box.write("signal.signal(signal.SIGUSR2, lambda *_: sys.exit()); mark('up'); hang()")
    job = box.start(
        None, "--notice-signal", "usr2", command=["bash", "-c", "python task.py; exit $?"], n=1
    )
    box.marked("up")
    job.signal(signal.SIGUSR1)
    job.finish().expect(0, "notice")


def test_a_notice_that_nothing_can_receive_warns_and_harms_nothing(box):
    job = box.start("mark('up'); await_file('go')", "--each")
    box.marked("up")
    job.signal(signal.SIGUSR1)
    until(lambda: "should_stop()" in job.err, "the warning")
    (box.dir / "go").touch()
    job.finish().expect(0)


def test_an_unknown_time_limit_is_said(box):
    assert "not a Slurm job" in box.run("", "--each", "--exit-margin", "1m").expect(0).err


@pytest.mark.parametrize("launcher", [[], ["rankguard", "--each"]])
def test_earlier_handlers_run_and_forked_children_get_them_back(box, launcher):
    source = """
        assert not rankguard.should_stop()
        if not (child := os.fork()): mark("child"), hang()
        await_file("child"), os.kill(child, 15)
        assert os.waitpid(child, 0)[1] == 15 and not rankguard.should_stop()
        """
    assert box.call(*launcher, "python", box.write(source)).code == 0
    source = """
        signal.signal(15, lambda *_: log("mine"))
        rankguard.should_stop(), os.kill(os.getpid(), 15)
        while not rankguard.should_stop(3):
            time.sleep(0.01) or rankguard.should_stop() and sys.exit()
        """
    assert box.call(*launcher, "python", box.write(source)).code == (143 if launcher else 0)
    assert (box.dir / "log0").read_text() == "mine\n"


def test_without_the_launcher_threads_warn_once_and_usr1_is_caught(box):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def work():
            with rankguard.phase("x"): return rankguard.heartbeat(), rankguard.should_stop(1)
        pool = ThreadPoolExecutor(1)
        assert pool.submit(work).result() == pool.submit(work).result() == (None, False)
        rankguard.should_stop(), os.kill(os.getpid(), signal.SIGUSR1)
        assert pool.submit(work).result() == (None, True)
        """
    job = box.call("python", "-W", "always", box.write(source))
    assert job.code == 0 and job.err.count("RuntimeWarning") == 1, job.err


@pytest.mark.parametrize("stuck", ["hang", "hold_gil"])
@pytest.mark.parametrize("beats", [True, False])
def test_a_stall_names_the_rank_that_others_wait_for_with_its_stack(box, stuck, beats):
    source = f"""
        def work():
            for step in range(5):
                if (me(), step) == (2, 3): {stuck}()
                {beats} and rankguard.heartbeat()
                barrier()
        rankguard.connect().run(work)
        """
    job = box.run(source, "--stall-timeout", "2", *LONG, n=4).expect(123, "stall", rank=2)
    assert any(line.endswith(f"in {stuck}") for line in job.said)
    dump = Path(job.record["stacks"]).read_text()
    assert dump.count("in barrier") == 3 and "== the task ==" in dump


def test_a_leader_that_is_stopped_between_batches_is_a_stall(box):
    source = """
        world = rankguard.connect()
        leader = world.run(os.getpid)[0]
        time.sleep(0.2), os.kill(leader, signal.SIGSTOP), world.run(me)
        """
    box.run(source, "--stall-timeout", "1").expect(123, "stall", rank=0)


def test_nobody_is_blamed_when_all_are_alike(box):
    box.run(None, "--each", "--stall-timeout", "0.5", command=["sleep", "999"]).expect(
        123, "stall", None
    )


def test_idleness_heartbeats_and_a_patient_phase_are_no_stall(box):
    source = """
        def beat():
            for _ in range(30): time.sleep(0.1), me() and rankguard.heartbeat()
        with rankguard.connect() as world:
            world.run(me), time.sleep(3), world.run(beat)
            with rankguard.phase("load", stall_timeout=60): world.run(time.sleep, 3)
        """
    box.run(source, "--stall-timeout", "2").expect(0)


def test_a_phase_arms_the_watchdog_by_itself(box):
    source = "with rankguard.phase('train', stall_timeout=0.5): hang()"
    box.run(source, "--each").expect(123, "stall")


def test_a_changing_file_is_progress(box):
    script = "for i in $(seq 30); do echo >>out; sleep 0.1; done; touch done; sleep 999"
    flags = ("--each", "--stall-timeout", "2", "--stall-file", "out")
    box.run(None, *flags, command=["sh", "-c", script]).expect(123, "stall")
    assert box.has("done")


def test_a_stall_can_only_warn(box):
    job = box.start("await_file('go')", "--each", "--stall-timeout", "1", "--stall-action", "warn")
    until(lambda: "no progress" in job.err, "the warning")
    (box.dir / "go").touch()
    job.finish().expect(0)


@pytest.mark.parametrize(
    ("flags", "code", "kind"),
    [
        (("--stall-timeout", "1"), 123, "stall"),
        (("--probe", "! test -e draining", "--probe-interval", "0.5"), 122, "probe-failed"),
    ],
)
def test_watchdogs_stay_armed_while_batches_drain(box, flags, code, kind):
    source = """
        task = os.getpid()
        def work():
            while os.path.exists(f"/proc/{task}"): rankguard.heartbeat(), time.sleep(0.01)
            mark("draining"), hang()
        rankguard.connect().submit(work)
        """
    box.run(source, *flags, *LONG).expect(code, kind)


def test_a_probe_runs_once_a_host_and_fails_after_its_retries_with_its_output(box):
    probe = "echo >>runs; echo 'GPU 3 fell off the bus'; exit 4"
    job = box.run("hang()", "--each", "--probe", probe, "--probe-interval", "1", n=3)
    assert "rankguard:   GPU 3 fell off the bus" in job.expect(122, "probe-failed").said
    assert (box.dir / "runs").read_text() == "\n" * 3


def test_a_probe_that_hangs_fails_and_is_cleaned_up(box):
    flags = ("--probe", "setsid sleep 999 & sleep 999", "--probe-interval", "0.3")
    assert "no answer" in box.run("hang()", "--each", *flags).expect(122, "probe-failed").err


def test_failures_count_only_in_a_row_and_not_in_the_start_period(box):
    probe = "echo >>runs; case $(wc -l <runs) in 4|6) exit 0;; *) exit 1;; esac"
    flags = ("--probe", probe, "--probe-interval", "0.5", "--probe-retries", "2")
    box.run("hang()", "--each", *flags, "--probe-start-period", "1h").expect(122, "probe-failed")
    assert (box.dir / "runs").read_text() == "\n" * 8


def test_moving_a_large_argument_does_not_use_up_the_start_timeout(box):
    source = "rankguard.connect().run(lambda _: time.sleep(3), bytes(1 << 20))"
    box.run(source, "--stall-timeout", "1", "--stall-start-timeout", "1h").expect(0)


def test_a_task_and_its_ranks_may_count_different_steps(box):
    source = """
        def epoch(number):
            rankguard.should_stop(10**9 * (number + 1)), mark("up"), time.sleep(0.05)
        world, number = rankguard.connect(), 0
        while not rankguard.should_stop(number):
            world.run(epoch, number)
            number += 1
        """
    job = box.start(source)
    box.marked("up")
    job.signal(signal.SIGUSR1)
    job.finish().expect(0, "notice")


def test_a_later_notice_reaches_a_program_that_was_not_ready_for_the_first(box):
    source = """
        mark("up"), await_file("go")
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0)), mark("ready"), hang()
        """
    job = box.start(source, "--each", form="alone")
    box.marked("up")
    job.signal(signal.SIGUSR1)
    until(lambda: job.said)
    (box.dir / "go").touch(), box.marked("ready")
    until(lambda: job.signal(signal.SIGUSR1) or job.process.poll() is not None)
    job.finish().expect(0, "notice")


@pytest.mark.parametrize(("daemon", "status"), [(False, 0), (True, -15)])
def test_terminating_ones_own_worker_does_not_end_the_job(box, daemon, status):
    source = f"""
        import multiprocessing
        def work():
            while not rankguard.should_stop():
                mark("up"), time.sleep(0.01)
        worker = multiprocessing.get_context("fork").Process(target=work, daemon={daemon})
        worker.start(), await_file("up"), worker.terminate(), worker.join()
        assert worker.exitcode == {status} and not rankguard.should_stop()
        """
    box.run(source, "--each", form="alone").expect(0)


def test_a_pattern_that_takes_for_ever_costs_a_warning(box):
    source = """
        print("it was the best of times and it was the worst of times", flush=True)
        await_file("go")
        """
    flags = "--each", "--stall-timeout", "1h", "--progress-pattern", r"^(\w+\s?)+: loss"
    job = box.start(source, *flags)
    until(lambda: "--progress-pattern" in job.err, "the warning")
    (box.dir / "go").touch()
    job.finish().expect(0)


@pytest.mark.parametrize(
    "observer",
    ["observe.hangs.Hangs.facts", "observe.progress.output.Lines.look"],
)
def test_a_fault_in_our_own_watching_costs_one_warning(box, observer):
    broken = f"""
        from unittest import mock
        from rankguard_launcher.entry import main
        mock.patch("rankguard_launcher.{observer}", side_effect=KeyError("a bug")).start()
        main()
        """
    flags = "--each", "--stall-timeout", "1", "--stall-action", "warn"
    task = box.write("await_file('go')")
    job = box.spawn(["python", box.write(broken, "broken.py"), *flags, "python", task])
    until(lambda: "a bug" in job.err, "the warning")
    time.sleep(2)
    (box.dir / "go").touch()
    assert job.finish().expect(0).err.count("a bug") == 1
