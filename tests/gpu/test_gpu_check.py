"""scripts/gpu-check, as far as it runs without a GPU."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness import PATIENCE, ROOT, until

pytestmark = pytest.mark.torch

# Added to a copy of rankguard, which then leaves a process and exits 0 whatever the job did.
SABOTAGE = """
real_main = main

def main():
    import subprocess
    if not os.fork():
        real_main()
    os.wait()
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
"""


class Check:
    """Runs the command, and finds all that it has started by a variable that they inherit."""

    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex

    def start(self, *arguments, checkout=ROOT):
        ours = {"TEST_JOB_MARK": self.mark, "TMPDIR": str(self.folder), "CUDA_VISIBLE_DEVICES": ""}
        self.process = subprocess.Popen(
            [sys.executable, checkout / "scripts/gpu-check", *arguments],
            env=os.environ | ours,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        return self

    def finish(self, code):
        self.out, self.err = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == code, self.out + self.err
        assert not self.survivors()

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_JOB_MARK") == self.mark:
                    found.append(process)
        return found

    def result_of(self, case):
        return re.search(rf"^{case} +(\w+)", self.out, re.MULTILINE)[1]


@pytest.fixture
def check(tmp_path):
    check = Check(tmp_path)
    yield check
    for process in check.survivors():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.long
def test_a_rehearsal_never_reads_as_a_gpu_result(check):
    check.start("--cpu", "graph").finish(0)
    lines = check.out.splitlines()
    assert check.result_of("graph") == "rehearsed" and "passed" not in check.out
    assert "not a GPU result" in lines[0] and "not a GPU result" in lines[-1]
    not_run = check.out.partition("Not run, because it needs a GPU:")[2]
    assert all(words in not_run for words in ("CUDA graph", "no GPU memory", "no CUDA context"))
    assert not list(check.folder.glob("gpu-check-*"))


def test_without_a_gpu_it_refuses(check):
    check.start().finish(2)
    assert "needs an NVIDIA GPU" in check.err and "--cpu" in check.err and not check.out


@pytest.mark.long
def test_a_checkout_that_lies_and_leaves_a_process_fails(check, tmp_path):
    copy = tmp_path / "checkout"
    for part in ("launcher", "server", "scripts"):
        shutil.copytree(ROOT / part, copy / part)
    with open(copy / "launcher/rankguard_launcher/entry.py", "a") as entry:
        entry.write(SABOTAGE)
    check.start("--cpu", "kill", "--out", tmp_path / "out", checkout=copy).finish(1)
    assert check.result_of("kill") == "FAILED"
    assert "expected exit code 137; found exit code 0" in check.out
    assert "expected that no process is left; found sleep" in check.out
    assert "start-up hook" not in check.out  # the ranks had the copy's, not the installed one
    logs = Path(re.search(r"logs: (.*)", check.out)[1])
    assert logs.is_relative_to(tmp_path / "out")
    assert "rankguard: job FAILED" in (logs / "rankguard/stderr").read_text()


@pytest.mark.long
def test_a_case_that_runs_out_of_time_fails_and_so_does_an_interrupted_one(check):
    check.start("--cpu", "--case-timeout", "1", "hang", "crash", "kill")
    until(lambda: list(check.folder.glob("gpu-check-*/crash/rankguard/stderr")), "the second case")
    check.process.send_signal(signal.SIGTERM)
    check.finish(1)
    assert "hang FAILED:\n  time ran out" in check.out
    assert "kill FAILED:\n  the check was interrupted" in check.out


@pytest.mark.parametrize(
    ("running", "ended", "passed", "failure"),
    [
        ((1500, 3), (500, 1), 3, None),
        ((1900, 4), (500, 1), 2, "the number of new CUDA contexts to be 2; found 3"),
        ((1500, 3), (500, 2), 2, "no CUDA context is left; found 1 more"),
        ((1500, 3), (900, 1), 2, "no GPU memory is left; found 400 MiB more"),
        ((500, 1), (500, 1), 0, None),  # NVML sees nothing of the job, so nothing may pass
    ],
)
def test_what_it_makes_of_nvmls_readings(monkeypatch, running, ended, passed, failure):
    """A reading is the MiB in use and the number of contexts."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from gpu import gpu_use
    from gpu.results import Result

    monkeypatch.setattr(gpu_use, "_RELEASE_WAIT", 0)
    result = Result("case")
    use = gpu_use.GpuUse(SimpleNamespace(read=iter([(500, 1), running, ended]).__next__), result)
    use.check_running({-1, -2})
    use.check_ended()
    assert result.passed == passed
    assert [failure in each for each in result.failures] == [True] * bool(failure)
    assert result.passed + len(result.failures) + len(result.not_run) == 4
