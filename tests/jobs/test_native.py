"""Stacks, progress and last lines of ranks that are not Python."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import PROGRAMS, until, venv
from rankguard_launcher.observe.stacks import native
from rankguard_launcher.observe.stacks.debuggers import Frame

pytestmark = pytest.mark.tools
WATCH = ("--each", "--stall-timeout", "3", "--stall-start-timeout", "80")
SOURCES = {
    "c.c": ("gcc", "#include <unistd.h>\nvoid relax(void) { pause(); }\nint main() { relax(); }"),
    "cpp.cpp": (
        "g++",
        "#include <unistd.h>\nnamespace grid { template <class T> void relax(T) { pause(); } }\n"
        "int main() { grid::relax(1); }",
    ),
    "fortran.f90": ("gfortran", "call relax\nend\nsubroutine relax\ncall sleep(999)\nend"),
}


def solver(box):
    compiler = shutil.which("mpicc", path=f"{venv(box.build)}:/usr/bin")
    subprocess.run([compiler, "-g", PROGRAMS / "solver.c", "-o", box.dir / "solver"], check=True)
    return "./solver"


def compiled(box, name, source=None):
    compiler, usual = SOURCES[name]
    (box.dir / name).write_text(source or usual)
    subprocess.run([compiler, "-g", name, "-o", "program"], cwd=box.dir, check=True)
    return "./program"


def with_tools(box, *tools):
    """A PATH that has only these."""
    (box.dir / "bin").mkdir()
    for tool in ("sh", "mount", "unshare", *tools):
        (box.dir / "bin" / tool).symlink_to(shutil.which(tool))
    return {"PATH": f"{box.dir}/bin:{venv(box.build)}"}


def showing(box, part):
    return until(lambda: part in (out := box.call("rankguard", "stacks", "--native").out) and out)


def end(job):
    job.signal(signal.SIGTERM)
    return job.finish().expect(143, "signal")


@pytest.mark.alone
def test_a_stall_names_the_c_rank_that_is_outside_mpi(mpi):
    job = mpi.run(None, *WATCH, n=3, command=[solver(mpi), "hang"]).expect(123, "stall", rank=2)
    assert "ranks 0-1 wait in MPI_Barrier" in job.record["cause"]["message"]
    assert "rankguard:     wait_for_licence (solver.c:8)" in job.said


@pytest.mark.alone
@pytest.mark.parametrize("tool", ["eu-stack", "gdb"])
def test_ranks_that_spin_in_mpi_are_shown_together(box, tool):
    command = [solver(box), "hang"]
    job = box.start(None, "--each", n=3, command=command, env=with_tools(box, tool))
    until(lambda: box.has("struck"))
    out = showing(box, "== ranks 0-1 ==")
    assert out.startswith("== rank 2 ==") and "wait_for_licence (solver.c:8)" in out
    assert "main (solver.c:25)\n  PMPI_Barrier" in out
    end(job)


@pytest.mark.parametrize("name", SOURCES)
def test_each_language_has_its_frames_also_behind_a_wrapper_and_at_term(box, name):
    job = box.start(None, "--each", command=["sh", "-c", f"{compiled(box, name)}; exit $?"])
    assert f"({name}:" in showing(box, "== ranks 0-1 ==\nmain thread, native") + showing(
        box, "relax"
    )
    assert "relax" in Path(end(job).record["stacks"]).read_text()


def test_a_python_has_its_native_frames_among_its_own(box):
    job = box.start("mark('up'), hold_gil()", "--each", n=1, env=with_tools(box))
    box.marked("up")
    main = showing(box, "hold_gil (kit.py:").partition("\n\n")[0]
    assert "sleep (libc" in main.partition("hold_gil")[2]
    end(job)


def test_with_no_tool_it_says_what_to_install(box):
    job = box.start(None, "--each", command=[compiled(box, "c.c")], env=with_tools(box))
    showing(box, "program: sleeping")
    showing(box, "no native stack: install elfutils (eu-stack) or gdb")
    end(job)


def test_where_no_tool_can_attach_it_says_what_to_allow(box):
    source = "#include <sys/prctl.h>\n#include <unistd.h>\nint main() { prctl(4, 0); pause(); }"
    powerless = ["setpriv", "--bounding-set", "-sys_ptrace"] if os.geteuid() == 0 else []
    job = box.spawn([*powerless, "rankguard", "--each", compiled(box, "c.c", source)])
    assert "ptrace" in showing(box, "no native stack: eu-stack: ")
    end(job)


def test_a_tool_that_hangs_is_ended_in_time(box):
    env = with_tools(box, "sleep")
    (box.dir / box.write("#!/bin/sh\nsleep 999\n", "bin/eu-stack")).chmod(0o755)
    job = box.run(None, "--each", "--stall-timeout", "1", command=[compiled(box, "c.c")], env=env)
    assert "eu-stack took too long" in job.expect(123, "stall", rank=None).err


def test_term_does_not_interrupt_a_call_that_a_stop_would_fail(box):
    source = """#include <stdio.h>
        #include <sys/epoll.h>
        int main() {
            struct epoll_event event;
            fclose(fopen("up", "w")), epoll_wait(epoll_create(1), &event, 1, -1);
            fclose(fopen("interrupted", "w"));
        }"""
    job = box.start(None, "--each", n=1, command=[compiled(box, "c.c", source)])
    until(lambda: re.search("sleeping in .*poll", box.call("rankguard", "stacks").out))
    assert "would interrupt" in Path(end(job).record["stacks"]).read_text()
    assert not box.has("interrupted")


@pytest.mark.parametrize("flags", [(), ("--progress-pattern", "at step [0-9]")])
def test_what_c_has_printed_into_its_buffer_is_progress(box, flags):
    box.run(None, *WATCH, *flags, command=[solver(box), "slow"]).expect(0)


def test_also_if_a_filter_is_to_get_it(box):
    box.run(None, *WATCH, command=["bash", "-c", f"{solver(box)} slow | tee log$RANK"]).expect(0)


@pytest.mark.parametrize("form", ["local", "inside"])
def test_a_crash_has_its_last_lines_from_stdout_too(mpi, form):
    job = mpi.run(None, "--each", n=3, form=form, command=[solver(mpi), "crash"])
    assert "rankguard:   stdout: rank 2 is at step 3" in job.expect(139, "task-failed", 2).said
    assert "PYTHON" not in job.err and len(job.said) <= 15


def test_a_frame_with_no_name_shows_no_address_by_which_ranks_would_differ():
    frames = [Frame("0x7f911a44624a", "", "/lib/libc.so.6"), Frame("main", "a.c:3", "/a")]
    assert native._lines(frames).split("\n")[1:] == ["  main (a.c:3)", "  ? (libc.so.6)"]
