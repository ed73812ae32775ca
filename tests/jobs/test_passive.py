"""With no flag, the launcher's own job runs."""

import os
import pty
import subprocess

import pytest

from harness import AS_TYPED, FORMS, mpirun

SUM = "from mpi4py import MPI\nprint(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1))"


@pytest.mark.parametrize("form", FORMS)
def test_the_command_runs_on_every_rank(mpi, form):
    assert mpi.run(SUM, n=3, form=form, env=AS_TYPED).expect(0).out.split() == ["6"] * 3


@pytest.mark.parametrize(
    ("form", "flags", "rank"),
    [("front", [], ""), ("inside", [], ""), ("front", ["--each"], "1"), ("local", [], "1")],
)
def test_torchruns_variables_are_set_only_when_asked_for_or_when_we_launch(box, form, flags, rank):
    source = "log([os.getenv('RANK', ''), 'MASTER_PORT' in os.environ])"
    box.run(source, *flags, form=form, env=AS_TYPED).expect(0)
    assert box.read("log1") == f"{[rank, bool(rank)]}\n"


def test_connect_names_the_flag_that_it_needs(box):
    job = box.run("rankguard.connect()", env=AS_TYPED).expect(1, "task-failed")
    assert "--serve" in job.record["cause"]["detail"]


@pytest.mark.tools
@pytest.mark.parametrize("form", FORMS)
def test_a_fortran_rank_can_open_dev_null_when_the_job_writes_there(box, form):
    source = "open(unit=6, file='/dev/null', status='unknown')\nprint *, 1\nend\n"
    subprocess.run(
        ["gfortran", box.write(source, "task.f90"), "-o", "task"], check=True, cwd=box.dir
    )
    box.run(None, form=form, command=["./task"], stdout=subprocess.DEVNULL, env=AS_TYPED).expect(0)


def test_with_a_broken_mpiexec_only_a_program_that_needs_it_fails(box):
    env = AS_TYPED | {"HYDRA_IFACE": "none-such"}
    job = box.run(None, command=["sh", "-c", "echo $RANK"], env=env).expect(0)
    assert sorted(job.out.split()) == ["0", "1"] and "the ranks start without it" in job.err
    box.run(SUM, env=env).expect(125, "setup-failed")


@pytest.mark.tools
@pytest.mark.parametrize("form", ["front", "inside"])
def test_open_mpis_ranks_can_open_the_terminal(box, form):
    box.build = "system"
    master, terminal = pty.openpty()
    launcher = [*mpirun("system"), "-n", "1"]
    argv = ["rankguard", *launcher] if form == "front" else [*launcher, "rankguard"]
    script = "echo Password: > /dev/tty"
    job = box.call("setsid", "-wc", *argv, "sh", "-c", script, stdin=terminal, env=AS_TYPED)
    assert job.code == 0 and b"Password:" in os.read(master, 1000), job.err
    os.close(master), os.close(terminal)
