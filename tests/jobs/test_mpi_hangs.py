"""Who waits for whom in MPI programs that know nothing of us, with --trace-mpi and without."""

import json
import subprocess

import pytest

import random_programs
from harness import AS_TYPED, BUILDS, PROGRAMS, compiler, until

WATCH = ("--each", "--stall-timeout", "3", "--stall-start-timeout", "80", "--term-grace", "1")
TRACED = (*WATCH, "--trace-mpi")
WRONG_TAG = "deadlock: rank 0 waits in MPI_Recv from rank 2 with tag 0; rank 2 sent tag 9; rank 2"


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")

    def build(mpi, name, *options):
        if not (program := folder / "-".join([mpi, name, *options])).exists():
            tool = compiler(mpi) if name.endswith(".c") else "mpif90"
            argv = tool, "-g", "-rdynamic", *options, PROGRAMS / name, "-o", program
            subprocess.run(argv, check=True)
        return program

    return build


def stall(box, command, flags=TRACED, rank=None, n=4):
    job = box.run(None, *flags, n=n, command=command).expect(123, "stall", rank=rank)
    return job.record["cause"]


@pytest.mark.alone  # the debugger has a few seconds
def test_a_wrong_tag_is_a_deadlock_with_both_calls_and_their_lines(mpi, built):
    cause = stall(mpi, [built(mpi.build, "stuck.c"), "tag"])
    assert WRONG_TAG in cause["message"] and mpi.jobs[0].record["deadlock"] == [0, 2]
    assert cause["detail"].count("main (stuck.c:") == 2 and "--trace-mpi" not in cause["hint"]


@pytest.mark.alone  # the debugger has a few seconds
def test_without_the_flag_nobody_is_blamed_and_each_group_of_stacks_is_shown(mpi, built):
    cause = stall(mpi, [built(mpi.build, "stuck.c"), "tag"], WATCH)
    assert "rank 0 waits in MPI_Recv; ranks 1-3 wait in MPI_Barrier" in cause["message"]
    assert "ranks 1-3, main thread" in cause["detail"] and "--trace-mpi" in cause["hint"]


@pytest.mark.parametrize(
    ("bug", "says"),
    [
        ("halo", "ranks 1,3 wait in MPI_Waitall for MPI_Irecv from rank 2 with tag 0"),
        ("half", "MPI_Recv from rank 2 with tag 5 in a communicator from MPI_Comm_split"),
        ("mismatch", "rank 2 called MPI_Ibarrier where ranks 0-1,3 called MPI_Allreduce"),
        pytest.param("poll", "rank 2 is outside MPI", marks=pytest.mark.repeat),
    ],
)
def test_the_rank_that_is_waited_for_is_named(mpi, built, bug, says):
    assert says in stall(mpi, [built(mpi.build, "stuck.c"), bug], rank=2)["message"]


@pytest.mark.parametrize("build", ["mpich", pytest.param("openmpi", marks=pytest.mark.repeat)])
@pytest.mark.tools
def test_a_message_that_isendrecv_has_sent_is_not_waited_for(box, built, build):
    box.build = build
    cause = stall(box, [built(build, "stuck.c"), "swap"], rank=2)
    assert "rank 0 waits in MPI_Waitall for MPI_Irecv from rank 2" in cause["message"]


@pytest.mark.parametrize("binding", [pytest.param("mpi", marks=pytest.mark.repeat), "mpi_f08"])
def test_fortran_is_traced(box, built, binding):
    box.build = "system"
    assert (
        WRONG_TAG in stall(box, [built("system", "stuck.F90", f"-DBINDING={binding}")])["message"]
    )


@pytest.mark.parametrize("flags", [WATCH, pytest.param(TRACED, marks=pytest.mark.repeat)], ids=len)
def test_a_rank_that_has_raised_and_waits_in_finally_is_named(mpi, flags):
    source = """
        from mpi4py import MPI
        def load(): raise KeyError("no such shard")
        MPI.COMM_WORLD.barrier(), rankguard.heartbeat()
        try: load() if me() else MPI.COMM_WORLD.recv(source=1)
        finally: MPI.COMM_WORLD.barrier()
        """
    cause = stall(mpi, ["python", mpi.write(source)], flags, rank=1, n=2)
    assert "rank 1 raised KeyError: no such shard" in cause["message"]
    assert "in load" in cause["detail"]


@pytest.mark.tools
@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.repeat) for n in range(2, 24))]
)
def test_no_wrong_rank_is_named_in_a_random_program(box, seed):
    program = random_programs.make(seed)
    box.build = "mpich" if program.language == "torch" else BUILDS[seed % 3]
    job = random_programs.run(box, program, "8")
    assert random_programs.outcome(program, job.record) != "wrong", (program, job.err)


@pytest.mark.alone  # the debugger has a few seconds
@pytest.mark.long
def test_a_rank_that_finalizes_while_its_peer_waits_gets_a_warning(mpi, built):
    job = mpi.start(None, command=[built(mpi.build, "stuck.c"), "early"], env=AS_TYPED)
    # MPICH finalizes in a system call, which a debugger would interrupt.
    detail = "reading it would interrupt" if mpi.build == "mpich" else "main (stuck.c"
    until(lambda: detail in job.err, "the warning")
    assert "rank 1 is in MPI_Finalize, and rank 0 waits in MPI_Bcast" in job.said[0]
    job.signal(15), job.finish().expect(143, "signal")


@pytest.mark.slow
def test_a_rank_that_works_while_the_others_finalize_gets_no_warning(box):
    source = (
        "barrier()\nends = time.time() + 22\nwhile me() and time.time() < ends: time.sleep(0.01)"
    )
    assert not box.run(source, "--each").expect(0).said


def test_the_summary_keeps_the_innermost_frames_of_open_mpis_backtrace(box, built):
    box.build = "system"
    job = box.run(None, "--each", command=[built("system", "stuck.c"), "crash"])
    assert any("innermost" in line for line in job.expect(139, "task-failed", rank=1).said)


def test_a_slow_rank_is_named(box, built):
    box.build = "openmpi"  # whose ranks give up the processor while they wait
    job = box.start(
        None, "--each", "--trace-mpi", n=3, command=[built("openmpi", "paced.c"), "sleep", 1]
    )
    (slow,) = until(lambda: box.records() and job.record["slow_ranks"], "the slow rank")
    assert slow["rank"] == 1
    until(lambda: "slow: rank 1" in box.call("rankguard", "status").out)
    job.signal(15), job.finish()


@pytest.mark.tools
def test_status_and_report_show_each_ranks_time_in_mpi(box):
    source = "barrier(), mark(f'up{me()}')\nif me(): await_file('go')\nbarrier()"
    job = box.start(source, "--each", "--trace-mpi")
    box.marked("up0"), box.marked("up1")

    def shares():
        ranks = json.loads(box.call("rankguard", "status", "--json").out)["live"]["ranks"]
        return ranks[0]["mpi_percent"] > 60 > ranks[1]["mpi_percent"]

    until(shares), (box.dir / "go").touch()
    waiter, worker = job.finish().expect(0).record["time_in_mpi"]
    assert waiter > worker and "TIME IN MPI" in box.call("rankguard", "report").out


@pytest.mark.tools
def test_the_jobs_own_encoding_does_not_garble_the_tracers_path(box):
    env = {"PYTHONIOENCODING": "utf-16-le"}
    job = box.run(None, "--each", "--trace-mpi", command=["printenv", "LD_PRELOAD"], env=env)
    assert job.expect(0).out.endswith(".so\n") and not job.err


@pytest.mark.parametrize(
    ("mpicc", "why"),
    [("false", "false: it exited with 1"), ("/usr/bin/mpicc.openmpi", "uses another MPI")],
)
@pytest.mark.tools
def test_a_tracer_that_cannot_be_built_or_does_not_fit_costs_a_warning(box, mpicc, why):
    source = "from mpi4py import MPI\nprint(MPI.COMM_WORLD.Split().allreduce(me() + 1))"
    job = box.run(source, "--each", "--trace-mpi", env={"MPICC": mpicc}).expect(0)
    assert job.out.split() == ["3", "3"] and len(job.said) == 1 and why in job.said[0]
