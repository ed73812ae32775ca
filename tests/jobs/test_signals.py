"""TERM, INT and HUP; suspension; and nothing cutting a save short."""

import os
import pty
import shlex
import signal
import time

import psutil
import pytest

from harness import LONG, until

SAVER = """
    count = []
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signum, lambda *_: count.append(1))
    if not (loader := os.fork()):
        signal.signal(signal.SIGTERM, signal.SIG_DFL), mark(f"loader{me()}"), hang()
    await_file(f"loader{me()}"), mark(f"up{me()}")
    while not count: time.sleep(0.01)
    time.sleep(1.5 if me() == 0 else 0)
    print("saving", flush=True)
    assert os.waitpid(loader, os.WNOHANG) == (0, 0)
    log(f"saved after {len(count)}")
    """


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_the_task_can_run_a_checkpoint_batch(mpi, signum):
    source = f"""
        world, got = rankguard.connect(), []
        signal.signal({signum.value}, lambda *_: got.append(1))
        world.run(me), mark("up")
        while not got: time.sleep(0.01)
        world.run(lambda: (barrier(), log("saved")))
        """
    job = mpi.start(source, *LONG)
    mpi.marked("up")
    job.signal(signum)
    job.finish().expect(128 + signum, "signal")
    assert mpi.has("log0") and mpi.has("log1")


@pytest.mark.parametrize("victim", ["parent", "pid"])
def test_term_to_any_process_of_a_follower_ends_the_whole_job(mpi, victim):
    source = "rankguard.connect().run(lambda: mark(f'rank{me()}')); mark('up'); hang()"
    job = mpi.start(source, *LONG, form="inside")
    mpi.marked("up")
    os.kill(mpi.marked("rank1")[victim], signal.SIGTERM)
    job.finish().expect(143, "signal", rank=1)


@pytest.mark.parametrize(
    "wrapper",
    [
        "python task.py; touch went-on",
        "python task.py | tee output; touch went-on",
        "trap 'kill $pid; wait $pid; exit' TERM; python task.py & pid=$!; wait",
        "trap true EXIT; python task.py & wait",
        'python -c \'import subprocess; subprocess.run(["python", "task.py"])\'',
    ],
)
def test_a_program_behind_a_wrapper_gets_one_term_and_all_its_time(box, wrapper):
    box.write(SAVER)
    command = ["bash", box.write(wrapper, "run.sh")]
    job = box.start(None, "--each", "--stop-timeout", "0.5", command=command, n=1)
    box.marked("up0")
    job.signal(signal.SIGTERM)
    job.finish().expect(143, "signal")
    assert (box.dir / "log0").read_text() == "saved after 1\n" and not box.has("went-on")


@pytest.mark.parametrize("names", ["TERM TERM TERM", "INT TERM", "USR1 USR1 HUP", "USR1 USR2 TERM"])
@pytest.mark.parametrize("form", ["alone", "local", "front"])
def test_each_signal_to_rankguard_reaches_each_rank_once(box, form, names):
    source = f"""
        for name in {names.split()}:
            signal.signal(getattr(signal, "SIG" + name), lambda *_, name=name: log(name))
        log("up"), await_file("go")
        """
    job, logs = box.start(source, "--each", form=form), ["log0", "log1"][: 1 + (form != "alone")]
    expected = ["up"]
    for name in [*names.split(), None]:
        until(lambda: all(box.read(log).split() == expected for log in logs), f"{expected}")
        if name:
            job.signal(getattr(signal, f"SIG{name}")), expected.append(name)
    time.sleep(1)
    (box.dir / "go").touch()
    assert job.finish().record["cause"]["kind"] == "signal"
    assert all(box.read(log).split() == expected for log in logs)


@pytest.mark.parametrize("name", ["TERM", "INT", "QUIT", "USR1"])
def test_a_signal_that_was_ignored_when_we_started_stays_ignored(box, name):
    source = (
        f"assert signal.getsignal(signal.SIG{name}) == signal.SIG_IGN; mark('up'); await_file('go')"
    )
    job = box.spawn(
        ["bash", "-c", f"trap '' {name}; exec rankguard --each python {box.write(source)}"]
    )
    box.marked("up")
    job.signal(getattr(signal, f"SIG{name}"))
    time.sleep(1)
    (box.dir / "go").touch()
    assert not job.finish().expect(0).said


def test_a_served_task_behind_a_wrapper_saves_for_longer_than_the_stop_timeout(box):
    box.write(
        SAVER.replace("1.5 if", "6 if").replace(
            "count = []", "count = []; rankguard.connect().run(me)"
        )
    )
    job = box.start(
        None, "--stop-timeout", "5", command=["bash", box.write("python task.py\n:", "run.sh")]
    )
    box.marked("up0")
    job.signal(signal.SIGTERM)
    job.finish().expect(143, "signal")
    assert box.has("log0")


@pytest.mark.parametrize("also", [None, "front dies", "the agent dies"])
def test_nothing_shortens_a_save(box, also):
    job = box.start(SAVER, "--each", "--straggler-timeout", "0.1", "--term-grace", "0.2", n=3)
    ranks = [box.marked(f"up{rank}") for rank in range(3)]
    job.signal(signal.SIGTERM)
    until(lambda: job.record["cause"], "the signal")
    if also == "front dies":
        job.signal(signal.SIGKILL)
    elif also:
        until(lambda: box.has("log1"), "the first save")
        os.kill(ranks[2]["agent"], signal.SIGKILL)
    record = job.finish(linger=30 if also == "front dies" else 0).record
    assert (record["status"], record["exit_code"]) == ("KILLED", 143)
    assert (box.dir / "log0").read_text() == "saved after 1\n"


def test_a_save_goes_on_when_the_hub_itself_is_killed(box):
    job = box.start(SAVER, "--each", "--term-grace", "0.2")
    box.marked("up0"), box.marked("up1")
    job.signal(signal.SIGTERM)
    until(lambda: box.has("log1"), "rank 1's save")
    psutil.Process(job.process.pid).children()[0].kill()
    job.finish().expect(143, "signal")
    assert box.has("log0")


def test_the_checkpoint_timeout_ends_a_task_that_ignores_the_signal(box):
    source = "signal.signal(15, signal.SIG_IGN); mark('up'); hang()"
    job = box.start(source, "--checkpoint-timeout", "2", "--term-grace", "0.5")
    box.marked("up")
    sent = time.monotonic()
    job.signal(signal.SIGTERM)
    assert "--checkpoint" not in job.finish().expect(143, "signal").out
    assert job.record["later_causes"][0]["kind"] == "deadline"
    assert "raise --checkpoint-timeout" in job.record["later_causes"][0]["hint"]
    assert time.monotonic() - sent > 2.5


def test_the_tasks_own_status_comes_before_the_signals(box):
    job = box.start("signal.signal(15, lambda *_: sys.exit(7)); mark('up'); hang()", *LONG)
    box.marked("up")
    job.signal(signal.SIGTERM)
    job.finish().expect(7, "signal")


def test_a_second_ctrl_c_kills_at_once(box):
    source = """
        signal.signal(2, lambda *_: mark("interrupted")), signal.signal(15, signal.SIG_IGN)
        mark("up"), hang()
        """
    job = box.start(source, *LONG)
    box.marked("up")
    job.signal(signal.SIGINT)
    box.marked("interrupted")
    job.signal(signal.SIGINT)
    job.finish().expect(130, "signal")


@pytest.mark.parametrize("form", ["alone", "local"])
def test_ctrl_c_stops_the_shell_script_that_runs_the_job(box, form):
    master, terminal = pty.openpty()
    line = shlex.join([*box.argv(form, 2, ["--each"]), "python", box.write("mark('up'); hang()")])
    job = box.spawn(["setsid", "-wc", "bash", "-c", f"{line}; touch went-on"], stdin=terminal)
    box.marked("up")
    os.write(master, b"\x03")
    assert job.finish().record["exit_code"] == 130 and not box.has("went-on")
    os.close(master), os.close(terminal)


def test_a_batchs_own_term_handler_gets_the_term_grace(box):
    source = """
        def work():
            if me() == 0:
                signal.signal(15, lambda *_: (time.sleep(0.3), mark("handled"), os._exit(0)))
                mark("armed"), hang()
            await_file("armed"), 1 / 0
        rankguard.connect().run(work)
        """
    box.run(source, *LONG).expect(1, "batch-failed", rank=1)
    assert box.has("handled")


def test_hup_is_ignored_under_nohup(box):
    job = box.spawn(
        ["nohup", "rankguard", "--each", "python", box.write("mark('up'); await_file('go')")]
    )
    box.marked("up")
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)  # handled after it, and makes itself known
    until(lambda: job.said, "the notice")
    assert "SIGUSR1" in job.said[0]
    (box.dir / "go").touch()
    job.finish().expect(0)


@pytest.mark.parametrize("how", ["ctrl-z", "stop everything"])
def test_suspended_time_counts_towards_nothing(box, how):
    source = """
        mark(f"up{me()}")
        while not os.path.exists("go"): rankguard.heartbeat(), time.sleep(0.01)
        """
    job = box.start(source, "--each", "--peer-timeout", "3", "--stall-timeout", "3")
    rank = psutil.Process(box.marked("up1")["pid"])
    box.marked("up0")
    victims = [psutil.Process(job.process.pid)] if how == "ctrl-z" else job.survivors()
    for process in victims:
        process.send_signal(signal.SIGTSTP if how == "ctrl-z" else signal.SIGSTOP)
    until(lambda: rank.status() == psutil.STATUS_STOPPED, "the rank to stop")
    time.sleep(5)
    assert rank.status() == psutil.STATUS_STOPPED
    for process in victims:
        process.resume()
    time.sleep(1.5)  # for a deadline that had passed to be acted on, while the ranks still run
    (box.dir / "go").touch()
    job.finish().expect(0)


@pytest.mark.root
def test_as_pid_1_term_gives_143_and_no_zombie_stays(box):
    source = """
        subprocess.run("sleep 0.1 & exit", shell=True)
        import psutil
        while any(p.name() == "sleep" for p in psutil.process_iter()): time.sleep(0.02)
        mark("up"), hang()
        """
    job = box.spawn(["unshare", "-pf", "--mount-proc", "rankguard", "python", box.write(source)])
    assert box.marked("up")["parent"] == 1
    psutil.Process(job.process.pid).children()[0].terminate()
    job.finish().expect(143, "signal")


@pytest.mark.parametrize("name", ["QUIT", "ALRM", "XCPU", "PWR", "RTMIN", "URG", "WINCH"])
def test_any_other_signal_reaches_the_ranks_that_handle_it(box, name):
    source = f"""
        signal.signal(signal.SIG{name}, lambda *_: (log("saved"), sys.exit()))
        mark(f"up{{me()}}"), hang()
        """
    job = box.start(source, "--each")
    box.marked("up0"), box.marked("up1")
    job.signal(getattr(signal, f"SIG{name}"))
    job.finish().expect(0, None if name in ("URG", "WINCH") else "notice")
    assert box.has("log0") and box.has("log1")


def test_quit_ends_a_job_that_does_not_handle_it(box):
    job = box.start("mark(f'up{me()}'); hang()", "--each", *LONG)
    box.marked("up0"), box.marked("up1")
    job.signal(signal.SIGQUIT)
    job.finish().expect(131, "signal")


@pytest.mark.parametrize("stopped", [0, 2])
def test_ranks_save_though_one_supervisor_is_stopped(box, stopped):
    source = """
        import itertools
        for step in itertools.count():
            if rankguard.should_stop(step): break
            mark(f"up{me()}"), time.sleep(0.01)
        log("saved")
        """
    job = box.start(source, "--each", *LONG, n=3, form="inside")
    ranks = [box.marked(f"up{rank}") for rank in range(3)]
    os.kill(ranks[stopped]["parent"], signal.SIGSTOP)
    os.kill(ranks[1]["parent"], signal.SIGTERM)
    until(lambda: box.has("log1") and (stopped == 0 or box.has("log0")), "the saves")
    os.kill(ranks[stopped]["parent"], signal.SIGCONT)
    job.finish().expect(143, "signal")


@pytest.mark.parametrize(("before", "code"), [([], 137), (["--now"], 143)])
def test_stop_kill_ends_a_job_that_will_not_leave(box, before, code):
    job = box.start("signal.signal(15, signal.SIG_IGN), mark('up'), hang()", "--each", *LONG, n=1)
    box.marked("up")
    for flag in (*before, "--kill"):
        assert job.process.poll() is None
        assert box.call("rankguard", "stop", flag).code == 0
    job.finish().expect(code, "signal")
