"""Running the training job under torchrun or rankguard, within a case's deadline."""

import contextlib
import re
import shutil
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from gpu import environment, processes
from gpu.gpu_use import GpuUse
from gpu.job import plan
from gpu.machine import Machine
from gpu.results import CannotGoOn, Result

TRAIN = str(Path(__file__).resolve().parent / "job" / "train.py")
# rankguard moves PYTHONPATH behind installed packages, so both of the checkout's are loaded first.
_RANKGUARD = "import rankguard, rankguard_launcher.entry as entry; entry.main()"
_SETTINGS = (
    *("--each", "-n", str(plan.RANKS), "--config", "off"),
    *("--state-dir", "state", "--report", "record.json"),
    *("--stop-timeout", "30s", "--term-grace", "10s", "--checkpoint-timeout", "30s"),
)
_KILL_WAIT = 5


@dataclass(frozen=True)
class Case:
    machine: Machine
    folder: Path
    deadline: float
    result: Result

    def torchrun(self, workload):
        """Returns the job once it has ended well."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={plan.RANKS}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "--log-dir=logs"]
        with self._job("torchrun", launcher, workload, "none") as job:
            job.go_on()
            job.wait()
        if job.code:
            raise CannotGoOn(f"even without rankguard the job fails: {job.ending()}")
        return job

    @contextlib.contextmanager
    def rankguard(self, workload, event="none", *, flags=(), name="rankguard", checkpoint=None):
        """At the end of the block, waits for the job and checks that it has left nothing."""
        if "--max-restarts" not in flags:
            flags = (*flags, "--max-restarts", "0")
        launcher = [sys.executable, "-c", _RANKGUARD, *_SETTINGS, *flags, sys.executable]
        with self._job(name, launcher, workload, event, checkpoint) as job:
            yield job
            job.wait()
            left = processes.alive()
            self.result.check(not left, "that no process is left", processes.names(left))
            job.gpu_use.check_ended()

    @contextlib.contextmanager
    def _job(self, name, launcher, workload, event, checkpoint=None):
        (folder := self.folder / name).mkdir(parents=True)
        if checkpoint:
            shutil.copy(checkpoint, folder)
        backend = "nccl" if self.machine.on_gpu else "gloo"
        job = Job(self, folder, [*launcher, TRAIN, backend, workload, event])
        try:
            yield job
        finally:
            if left := processes.kill_all(_KILL_WAIT):
                self.result.failures.append(f"KILL did not end {processes.names(left)}")
            job.gpu_use.await_release()  # so that the next job is measured from an idle GPU


class Job:
    def __init__(self, case, folder, argv):
        self._case, self.folder = case, folder
        self.gpu_use = GpuUse(case.machine.meter, case.result)
        environ = environment.variables(folder, case.machine.on_gpu)
        self.process = processes.start(argv, folder, environ)
        self.code = self.ended_at = None

    def until(self, condition, what):
        while True:
            has_ended = self.process.poll() is not None
            if value := condition():
                return value
            if has_ended:
                raise CannotGoOn(f"the job ended before {what}: {self.ending()}")
            if time.monotonic() > self._case.deadline:
                raise CannotGoOn(f"time ran out before {what}")
            time.sleep(0.05)

    def await_pause(self, attempt=1):
        """Returns each rank's note."""
        name = f"paused.{attempt}"
        self.until(lambda: all(self.notes(name)), f"the ranks of attempt {attempt} were training")
        return self.notes(name)

    def go_on(self, attempt=1):
        (self.folder / f"go.{attempt}").touch()

    def wait(self):
        self.until(lambda: self.process.returncode is not None, "the job ended")
        self.code, self.ended_at = self.process.returncode, time.monotonic()

    def notes(self, name):
        return [plan.read_note(self.folder / f"{name}.{rank}") for rank in range(plan.RANKS)]

    def of_ranks(self, fact):
        """That part of each rank's result, or None for a rank that did not finish."""
        return [note.get(fact) for note in self.notes("result")]

    def text(self, stream):
        return (self.folder / stream).read_text(errors="replace")

    def printed_steps(self):
        return sorted(re.findall(r"rank \d+ step \d+ loss \S+", self.text("stdout")))

    def ending(self):
        errors = re.findall(r"\w+(?:Error|Exception): .+", self.text("stderr"))
        return f"exit code {self.process.returncode}" + (f", {errors[0][:200]}" if errors else "")

    @property
    def record(self):
        return plan.read_note(self.folder / "record.json")
