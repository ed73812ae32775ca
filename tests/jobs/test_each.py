"""--each: any program, on every rank."""

import json
import shutil
import subprocess

import pytest

from harness import FORMS, LONG, PROGRAMS, venv


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("fault", "code", "shown"),
    [("raise ValueError('boom')", 1, "ValueError: boom"), ("sys.exit(7)", 7, "exited with 7")],
)
def test_an_mpi4py_rank_fails_at_once_though_it_blocks_in_finalize(mpi, form, fault, code, shown):
    source = f"barrier()\nif me() == 2: {fault}\nbarrier()"
    job = mpi.run(source, "--each", *LONG, n=3, form=form).expect(code, "task-failed", rank=2)
    assert any(shown in line for line in job.said) and "ranks 0-1 ended by rankguard" in job.err


def test_raise_system_exit_behind_a_wrapper_counts_too(box):
    box.write("barrier()\nif me() == 1: raise SystemExit(7)\nbarrier()")
    command = ["bash", "-c", "python task.py; echo never"]
    box.run(None, "--each", *LONG, command=command).expect(7, "task-failed", rank=1)


def test_failures_that_the_program_handles_are_not_the_jobs(box):
    source = """
        try: sys.exit(3)
        except SystemExit as caught: assert caught.code == 3
        assert subprocess.run([sys.executable, "-c", "raise SystemExit(4)"]).returncode == 4
        import threading; threading.Thread(target=sys.exit, args=[5]).start()
        if not os.fork(): sys.exit(6)
        os.wait(), sys.exit(0)
        """
    assert box.run(source, "--each").expect(0).err == ""


def test_a_failed_rank_still_runs_its_exit_handlers_and_flushes(box):
    source = """
        import atexit
        if me() == 0: hang()
        atexit.register(mark, "cleaned up"), print("last words"), sys.exit("bad input")
        """
    job = box.run(source, "--each", *LONG).expect(1, "task-failed", rank=1)
    assert (
        box.has("cleaned up") and job.out == "last words\n" and "rankguard:   bad input" in job.said
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("fault", "code"), [("none", 0), ("exit", 7), ("abort", 9), ("crash", 139), ("forget", 1)]
)
@pytest.mark.tools
def test_a_c_program(mpi, form, fault, code):
    compiler = shutil.which("mpicc", path=f"{venv(mpi.build)}:/usr/bin")
    subprocess.run([compiler, PROGRAMS / "ring.c", "-o", mpi.dir / "ring"], check=True)
    flags = ("--each", "--shutdown-grace", "1" if fault == "forget" else "1h")
    job = mpi.run(None, *flags, n=3, form=form, command=["./ring", fault])
    if code:
        job.expect(code, "task-failed", rank=1)
    else:
        assert job.expect(0).out == "sum 3\n"


def test_a_shell_script_needs_no_mpi_and_its_last_lines_are_shown(box):
    script = r'[ $RANK = 2 ] && { printf "disk \033[31mfull\n" >&2; exit 93; }; exec sleep 999'
    env = {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}
    job = box.run(None, "--each", *LONG, n=3, command=["sh", "-c", script], env=env)
    assert r"rankguard:   disk \x1b[31mfull" in job.expect(93, "task-failed", rank=2).said


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), 9)", "os._exit(7)", "sys.exit(7)"])
@pytest.mark.parametrize("reaction", ["raise RuntimeError('gone')", "sys.exit(3)"])
def test_a_peer_that_fails_of_the_broken_connection_is_not_blamed(box, fault, reaction):
    """The culprit's supervisor is stopped for a moment, so the victim is heard of first."""
    source = f"""
        import socket
        sock = socket.socket(socket.AF_UNIX)
        if me() == 1:
            sock.bind("socket"), sock.listen(), mark("listening")
            peer = sock.accept()
            subprocess.Popen(["sh", "-c", f"sleep 0.15; kill -CONT {{os.getppid()}}"])
            os.kill(os.getppid(), signal.SIGSTOP)
            {fault}
        await_file("listening"), sock.connect("socket"), sock.recv(1)
        {reaction}
        """
    box.run(source, "--each", *LONG).expect(137 if "kill" in fault else 7, "task-failed", rank=1)


def test_a_rank_that_closes_its_connections_before_it_fails_is_still_the_cause(box):
    source = """
        if me() == 0:
            await_file("up"), mark("broken")
            raise RuntimeError("Connection closed by peer")
        mark("up"), await_file("broken"), time.sleep(0.2), 1 / 0
        """
    box.run(source, "--each", *LONG).expect(1, "task-failed", rank=1)


def test_the_straggler_timeout(box):
    job = box.run("me() and hang()", "--each", "--straggler-timeout", "0.5")
    job.expect(123, "stall", rank=1)


def test_ranks_get_torchruns_variables_and_keep_the_users_own(box):
    source = "import json; json.dump(dict(os.environ), open(f'env{me()}', 'w'))"
    box.run(source, "--each", env={"MASTER_PORT": "29123"}).expect(0)
    env = json.loads((box.dir / "env1").read_text())
    expected = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    expected |= {"GROUP_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29123"}
    assert expected.items() <= env.items() and env["TORCHELASTIC_RUN_ID"] == box.records()[0]["id"]
    assert env.get("OMP_NUM_THREADS") == box.env.get("OMP_NUM_THREADS")
    assert "SLURM_RANKGUARD_TICKET" not in env


def test_the_users_own_sitecustomize_still_runs(box):
    (box.dir / "site").mkdir()
    (box.dir / "site/sitecustomize.py").write_text("mine = True")
    source = """
        import sitecustomize
        assert sitecustomize.mine and not any("_hook" in entry for entry in sys.path)
        """
    env = {"PYTHONPATH": f"{box.dir}/site:{PROGRAMS}"}
    assert box.run(source, "--each", env=env).expect(0).err == ""


def test_a_rank_cannot_connect(box):
    job = box.run("rankguard.connect()", "--each", form="alone")
    assert "the flag --serve" in job.expect(1, "task-failed").err


@pytest.mark.parametrize("code", [1, 3])
def test_a_traceback_that_the_rank_outlived_is_not_shown_as_its_end(box, code):
    script = f"python -c 1/0; echo the real reason >&2; exit {code}"
    job = box.run("", "--each", n=1, command=["sh", "-c", script]).expect(code, "task-failed")
    assert job.record["cause"]["detail"].endswith("the real reason")


def test_an_uncaught_keyboard_interrupt_still_dies_of_sigint(box):
    source = "print(subprocess.run(['python', '-c', 'raise KeyboardInterrupt']).returncode)"
    assert box.run(source, "--each", form="alone").expect(0).out == "-2\n"


@pytest.mark.parametrize("form", ["inside", "local"])
@pytest.mark.slow
def test_ranks_left_waiting_in_finalize_do_not_upset_the_launcher(mpi, form):
    source = """
        from mpi4py import MPI
        if me() == 1: time.sleep(0.3), os.kill(os.getpid(), 9)
        """
    for _ in range(3):  # Open MPI's mpirun survives a rank left in a fence two times in three
        job = mpi.run(source, "--each", n=3, form=form).expect(137, "task-failed", rank=1)
        assert form == "inside" or job.err.splitlines() == job.said
