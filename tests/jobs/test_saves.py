"""A failing job keeps its saves, and waits for no rank that cannot save."""

import os
import signal
import time

import psutil
import pytest

from harness import LONG, until

# A save that writes for some seconds, and is whole once it has a last line.
SAVE = """
        def save(seconds):
            with open(f"save{me()}", "w", buffering=1) as file:
                for _ in range(seconds * 10): file.write("data\\n"), time.sleep(0.1)
                file.write("whole")
"""


def is_whole(box, rank=0):
    return box.read(f"save{rank}").endswith("whole")


@pytest.mark.slow
def test_by_default_a_term_handler_has_more_than_ten_silent_seconds(box):
    source = """
        if me(): await_file("up"), sys.exit(3)
        signal.signal(15, lambda *_: (time.sleep(10), mark("saved"), sys.exit()))
        mark("up"), hang()
        """
    box.run(source, "--each").expect(3, "task-failed", rank=1)
    assert box.has("saved")


def test_a_term_handler_that_is_still_writing_outlasts_the_grace_and_the_stop_timeout(box):
    source = f"""{SAVE}
        if me(): await_file("up"), sys.exit(3)
        signal.signal(15, lambda *_: (save(5), sys.exit()))
        mark("up"), hang()
        """
    box.run(source, "--each", "--term-grace", "1", "--stop-timeout", "1").expect(3, "task-failed")
    assert is_whole(box)


@pytest.mark.parametrize("form", ["local", "inside"])
def test_a_failing_ranks_exit_handler_that_is_still_writing_outlasts_them_too(box, form):
    source = f"""{SAVE}
        import atexit
        if me(): hang()
        atexit.register(save, 7), 1 / 0
        """
    job = box.run(source, "--each", "--term-grace", "1", "--stop-timeout", "2", form=form)
    job.expect(1, "task-failed", rank=0)
    assert is_whole(box)


def test_a_save_that_never_ends_has_the_checkpoint_timeout(box):
    source = f"""{SAVE}
        if me(): await_file("up"), sys.exit(3)
        signal.signal(15, lambda *_: save(9999))
        mark("up"), hang()
        """
    job = box.run(source, "--each", "--term-grace", "1", "--checkpoint-timeout", "4")
    assert job.expect(3, "task-failed").seconds > 4 and not is_whole(box)


@pytest.mark.slow
def test_a_rank_that_handles_term_but_waits_for_the_dead_one_gets_no_grace(mpi):
    source = """
        signal.signal(15, lambda *_: None), barrier()
        if me(): time.sleep(0.5), os._exit(3)
        barrier()
        """
    mpi.run(source, "--each", *LONG).expect(3, "task-failed", rank=1)


@pytest.mark.parametrize("victim", ["hub", "guard"])
def test_a_save_after_a_notice_goes_on_when_rankguard_is_killed(box, victim):
    source = f"""{SAVE}
        signal.signal(signal.SIGUSR1, lambda *_: (save(4), sys.exit()))
        mark(f"up{{me()}}"), hang()
        """
    job = box.start(source, "--each", "--term-grace", "0.5")
    box.marked("up0"), box.marked("up1")
    job.signal(signal.SIGUSR1)
    until(lambda: all(box.read(f"save{rank}").count("data") > 5 for rank in (0, 1)), "the saves")
    guard = psutil.Process(job.process.pid)
    os.kill((guard.children()[0] if victim == "hub" else guard).pid, signal.SIGKILL)
    job.finish(linger=30)
    assert is_whole(box, 0) and is_whole(box, 1)


@pytest.mark.slow
def test_ranks_that_go_on_calling_mpi_without_a_forgiven_one_are_working(box):
    source = """
        from mpi4py import MPI
        import array
        ours = MPI.COMM_WORLD.Split(me() == 2)
        if me() == 2: 1 / 0
        data, go_on, until = array.array("d", bytes(1 << 24)), True, time.monotonic() + 16
        while go_on:
            ours.Allreduce(MPI.IN_PLACE, data)
            go_on = ours.bcast(time.monotonic() < until)
        mark(f"done{me()}")
        """
    command = ["sh", "-c", f"python {box.write(source)} || echo forgiven"]
    started = time.monotonic()
    job = box.run(None, "--each", n=3, command=command).expect(0)
    assert job.out == "forgiven\n" and box.has("done0") and time.monotonic() - started > 16
