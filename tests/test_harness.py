"""The checks that every job test relies on can fail, and CI leaves out only the long tests."""

import os
import subprocess
import sys

import pytest

import shm
from harness import ROOT


@pytest.mark.parametrize("is_shared", [False, pytest.param(True, marks=pytest.mark.alone)])
def test_a_file_left_in_shared_memory_is_found(box, is_shared):
    path = shm.FOLDER / f"left-by-a-test-{os.getpid()}"
    if is_shared:
        box.shared_memory.close()
        box.shared_memory = shm.Shared(patience=0)
    job = box.spawn(["touch", path])
    try:
        with pytest.raises(AssertionError, match=f"left behind.*{path.name}"):
            job.finish()
    finally:
        path.unlink(missing_ok=True)


def test_a_process_left_running_is_found(box):
    with pytest.raises(AssertionError, match="left running"):
        box.call("sh", "-c", "(while :; do sleep 1; done) &")


@pytest.mark.slow
def test_ci_runs_every_test_and_each_case_once():
    def cases(*options):
        argv = [sys.executable, "-m", "pytest", "--collect-only", "-q", *options]
        listing = subprocess.check_output(argv, cwd=ROOT, text=True)
        return {line for line in listing.splitlines() if "::" in line}

    def tests(cases):
        return {case.partition("[")[0] for case in cases}

    quick, rest = cases("--tier=quick"), cases("--tier=ci", "--without-quick")
    assert quick and not quick & rest
    assert tests(quick | rest) == tests(cases("--tier=all", "-m", "not long"))
