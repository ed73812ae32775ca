"""Only facts end a job, and a failure is seen without the program's help."""

import contextlib
import os
import signal

import pytest

from harness import LONG, until, venv

FAULT = "barrier()\nif me() == 1: {}\nbarrier()"


@pytest.mark.torch
def test_a_child_with_a_torch_group_of_its_own_may_fail(box):
    child = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1), 1 / 0
        """
    box.write(child, "child.py")
    source = "me() or log(subprocess.run([sys.executable, 'child.py']).returncode)"
    box.run(source, "--each").expect(0)
    assert (box.dir / "log0").read_text() == "1\n"


def test_an_exception_that_c_code_prints_is_no_failure(mpi):
    source = """
        import ctypes
        barrier(), ctypes.pythonapi.PyRun_SimpleString(b"1/0"), barrier()
        time.sleep(0 if me() else 1)
        """
    job = mpi.run(source, "--each").expect(0)
    assert "ZeroDivisionError" in job.err and not job.said


def test_a_term_from_the_scripts_own_timeout_is_not_the_jobs(box):
    box.write("while not rankguard.should_stop(): mark(f'up{me()}'), time.sleep(0.01)")
    script = """
        timeout 1000 python task.py & until test -e up$RANK; do sleep 0.01; done
        kill -ALRM $!; wait; echo done
        """
    assert box.run(None, "--each", command=["sh", "-c", script]).expect(0).out == "done\n" * 2


@pytest.mark.slow
def test_a_wrapper_may_handle_the_failure_of_an_mpi_program(mpi):
    """Rank 1 waits in MPI_Finalize for longer than the stop timeout, but nobody waits for it."""
    source = """
        barrier()
        if me() == 1: 1 / 0
        until = time.time() + 5
        while time.time() < until: sum(range(10_000))
        """
    command = ["sh", "-c", f"python {mpi.write(source)} || echo handled"]
    job = mpi.run(None, "--each", "--stop-timeout", "1", command=command)
    assert job.expect(0).out == "handled\n"


def test_an_exit_handler_may_take_a_failure_back(box):
    source = """
        import atexit
        if me(): atexit.register(os._exit, 0), sys.exit(3)
        time.sleep(4)
        """
    box.run(source, "--each", "--stop-timeout", "2").expect(0)


def test_a_peer_that_needs_nothing_of_the_failed_rank_finishes_its_work(mpi):
    source = "barrier()\nif me() == 1: 1 / 0\ntime.sleep(2), mark('results')"
    mpi.run(source, "--each", *LONG).expect(1, "task-failed", rank=1)
    assert mpi.has("results")


def test_work_after_mpi_finalize_outlives_a_peers_exit(mpi):
    source = """
        from mpi4py import MPI
        MPI.Finalize()
        if me() == 1: sys.exit(3)
        time.sleep(1), mark("results")
        """
    mpi.run(source, "--each", *LONG).expect(3, "task-failed", rank=1)
    assert mpi.has("results")


def test_a_watchdog_does_not_wait_for_work_after_mpi_finalize(box):
    source = "from mpi4py import MPI\nMPI.Finalize(), me() and hang()"
    box.run(source, "--each", "--straggler-timeout", "0.5", *LONG).expect(123, "stall", rank=1)


@pytest.mark.slow
def test_a_peer_that_only_sleeps_does_not_keep_a_failed_job(box):
    job = box.run("barrier()\nif me() == 1: 1 / 0\nhang()", "--each", *LONG)
    job.expect(1, "task-failed", rank=1)


@pytest.mark.parametrize("hook", ["lambda *_: None", "lambda *_: sys.exit(5)"])
def test_a_program_with_its_own_excepthook(mpi, hook):
    job = mpi.run(f"sys.excepthook = {hook}\n" + FAULT.format("1 / 0"), "--each", *LONG)
    job.expect(5 if "exit" in hook else 1, "task-failed", rank=1)


@pytest.mark.parametrize(("fault", "code"), [("1 / 0", 1), ("sys.exit(7)", 7)])
@pytest.mark.parametrize("python", ["env PYTHONPATH=. python", "python -I", "python -E"])
def test_a_python_that_does_not_get_our_pythonpath(box, python, fault, code):
    source = f"import sys\nfrom mpi4py.MPI import COMM_WORLD as w\nif w.rank: {fault}\nw.barrier()"
    job = box.run(None, "--each", *LONG, command=[*python.split(), "-c", source])
    job.expect(code, "task-failed", rank=1)


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_python_that_no_hook_can_reach(mpi, goes_on):
    source = """if True:
        import time, traceback
        from mpi4py.MPI import COMM_WORLD as world
        if not world.rank: time.sleep(4) if GOES_ON else world.barrier()
        elif not GOES_ON: 1 / 0
        else:
            try: 1 / 0
            except Exception: traceback.print_exc()
        """.replace("GOES_ON", str(goes_on))
    (packages,) = venv(mpi.build).parent.glob("lib/python*/site-packages")
    library = [f"MPI4PY_LIBMPI={path}" for path in packages.parent.parent.glob("libmpi.so.??")]
    command = ["env", *library, f"PYTHONPATH={packages}", "python", "-S", "-c", source]
    job = mpi.run(None, "--each", *LONG, command=command)
    job.expect(0) if goes_on else job.expect(1, "task-failed", rank=1)


def test_a_rank_that_waits_in_mpi_init_for_one_that_has_left(mpi):
    job = mpi.run("me() or barrier()", "--each", *LONG).expect(1, "task-failed", rank=1)
    assert "rank 0 waits for it in MPI_Init" in job.err


def test_ranks_that_all_skip_mpi_finalize_may_finish_far_apart(box):
    source = """
        barrier()
        until = time.time() + (0 if me() else 3)
        while time.time() < until: sum(range(10_000))
        os._exit(0)
        """
    box.run(source, "--each", "--shutdown-grace", "0.5").expect(0)


@pytest.mark.parametrize("fault", ["1 / 0", "sys.exit(1)"])
@pytest.mark.parametrize(
    "block",
    [
        "import atexit; atexit.register(time.sleep, 999)",
        "import threading; threading.Thread(target=time.sleep, args=[999]).start()",
    ],
)
def test_a_failed_rank_that_never_exits_meets_the_stop_timeout(box, block, fault):
    source = (
        f"import os, sys, time\nif os.environ['RANK'] == '0': time.sleep(999)\n{block}\n{fault}"
    )
    job = box.run(None, "--each", "--stop-timeout", "1", command=["python", "-c", source])
    job.expect(1, "task-failed", rank=1)


@pytest.mark.parametrize("fault", ["raise ValueError('boom')", "os.kill(os.getpid(), 9)"])
@pytest.mark.torch
def test_the_final_failure_under_an_inner_torchrun_names_the_trainer(box, fault):
    script = box.write(f"if os.environ['RANK'] == '1': {fault}\nhang()")
    command = ["torchrun", "--standalone", "--nproc-per-node", "2", script]
    job = box.run(None, "--each", form="alone", command=command).expect(1, "task-failed", rank=1)
    assert ("boom" if "boom" in fault else "SIGKILL") in job.record["cause"]["message"]


def test_the_summary_names_no_rank_twice(box):
    source = "mark(f'up{me()}'), await_file('up0', 'up1'), me() < 2 and sys.exit(3), hang()"
    job = box.run(source, "--each", n=3).expect(3, "task-failed")
    named = {job.record["cause"]["rank"], *(c["rank"] for c in job.record["later_causes"])}
    fates = next(line for line in job.said if "ended by rankguard" in line)
    assert not any(str(rank) in fates for rank in named)


def test_a_term_while_a_failed_attempt_is_cleaned_up_ends_the_job(box):
    source = """
        if me(): await_file("up"), sys.exit(3)
        signal.signal(15, lambda *_: mark("ending")), mark("up"), await_file("go")
        """
    job = box.start(source, "--each", "--max-restarts", "3", *LONG)
    box.marked("ending")
    job.signal(signal.SIGTERM)
    box.call("rankguard", "status")  # by its answer, the hub has had the signal
    (box.dir / "go").touch()
    assert len(job.finish().expect(3, "task-failed").record["attempts"]) == 1


def test_timers_end_with_their_attempt(box):
    source = """
        if os.environ["RANKGUARD_ATTEMPT"] == "1": sys.exit(3)
        time.sleep(5)
        """
    job = box.run(source, "--each", "--max-restarts", "1", "--term-grace", "0.2").expect(0)
    assert job.record["seconds"]["other"] >= 5 > job.record["seconds"]["shutdown"]


def test_a_supervisor_that_hears_of_the_end_late_still_cleans_up(box):
    source = """
        if me() == 0: await_file("go"), sys.exit(3)
        subprocess.Popen(["setsid", "sleep", "999"]), mark("up"), hang()
        """
    job = box.start(source, "--each", "--term-grace", "0.2", form="inside")
    supervisor = box.marked("up")["parent"]
    os.kill(supervisor, signal.SIGSTOP)
    (box.dir / "go").touch()
    until(lambda: job.record["finished_at"], "the verdict")
    with contextlib.suppress(ProcessLookupError):  # mpiexec kills it once rank 0 has exited
        os.kill(supervisor, signal.SIGCONT)
    job.finish().expect(3, "task-failed", rank=0)


@pytest.mark.root
def test_a_stall_file_on_a_file_system_that_hangs_blocks_nothing(box):
    """The mount's server never answers, and is gone with the job's last process."""
    (box.dir / "dead").mkdir()
    script = """
        exec 9<>/dev/fuse
        mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 dead dead || exit 99
        "$@" 9<&-
        """
    source = "for _ in range(300): rankguard.heartbeat(), time.sleep(0.01)"
    flags = ["--each", "--stall-timeout", "2", "--stall-file", box.dir / "dead/out"]
    job = ["rankguard", *flags, "python", box.write(source)]
    box.call("unshare", "--mount", "bash", "-c", script, "bash", *job).expect(0)
