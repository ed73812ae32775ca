"""Runs the real command, and checks from outside that it left nothing."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

import shm

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
BUILDS = ("mpich", "openmpi", "system")
FORMS = ("local", "inside", "front")
PATIENCE = float(os.environ.get("TEST_PATIENCE", 90))
# Far enough off that a test which passes within PATIENCE has not waited for any of them.
LONG = ("--stop-timeout", "1h", "--shutdown-grace", "1h", "--term-grace", "1h")
AS_TYPED = {"RANKGUARD_SERVE": ""}  # for a job that goes by its flags alone
PRELUDE = "import os, signal, subprocess, sys, time\nimport rankguard\nfrom kit import *\n"


def venv(build):
    """MPICH is in the environment that runs the tests."""
    return Path(sys.prefix if build == "mpich" else ROOT / ".venvs" / build) / "bin"


def compiler(build):
    return shutil.which("mpicc", path=f"{venv(build)}:/usr/bin")


def mpirun(build):
    if build == "mpich":
        return [str(venv(build) / "mpirun")]
    program = "/usr/bin/mpirun.openmpi" if build == "system" else str(venv(build) / "mpirun")
    return [program, "--oversubscribe", "--bind-to", "none"]


def without_gloos_lines(output):
    """Some releases of PyTorch print a line for each group that a rank joins."""
    return "".join(line for line in output.splitlines(True) if not line.startswith("[Gloo] "))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Sandbox:
    """A working folder, a state folder and a /dev/shm for the jobs of one test."""

    def __init__(self, folder, build="mpich"):
        self.dir, self.build, self.jobs = Path(folder), build, []
        self.variables = {}  # for every job
        (self.dir / "tmp").mkdir()
        self.shared_memory = shm.for_one_test()
        self.shm = self.shared_memory.path  # None if it is the machine's own

    @property
    def env(self):
        foreign = (
            "SLURM_",
            "RANKGUARD_",
            "_RANKGUARD_",
            "PMI",
            "OMPI_",
            "TLLM_",
            "MLFLOW_",
            "WANDB_",
            "PYTHON",
            "PYTEST_",
        )
        env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        return env | {
            "PATH": f"{venv(self.build)}:{env['PATH']}",
            "PYTHONPATH": str(PROGRAMS),
            "RANKGUARD_SERVE": "1",  # so a job is served unless it has --each, or AS_TYPED
            "XDG_STATE_HOME": str(self.dir / "state"),
            "XDG_CACHE_HOME": str(ROOT / ".venvs/cache"),  # so --trace-mpi is built only once
            "TMPDIR": str(self.dir / "tmp"),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            **self.variables,
        }

    def write(self, source, name="task.py"):
        prelude = PRELUDE if name.endswith(".py") else ""
        (self.dir / name).write_text(prelude + textwrap.dedent(source).lstrip("\n"))
        return name

    def argv(self, form, n, flags):
        launcher = [*mpirun(self.build), "-n", str(n)]
        return {
            "alone": ["rankguard", *flags],
            "local": ["rankguard", "-n", str(n), *flags],
            "inside": [*launcher, "rankguard", *flags],
            "front": ["rankguard", *flags, *launcher],
        }[form]

    def start(self, source, *flags, n=2, form="local", command=None, **options):
        command = command or ["python", self.write(source)]
        return self.spawn([*self.argv(form, n, flags), *command], **options)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).finish()

    def spawn(self, argv, env=None, **options):
        self.jobs.append(Job(self, [str(word) for word in argv], env or {}, **options))
        return self.jobs[-1]

    def call(self, *argv, **options):
        return self.spawn(argv, **options).finish()

    def marked(self, name):
        """Wait for kit.mark(name), and return who made it."""
        until((self.dir / name).exists, f"{name}\n{self.jobs and self.jobs[0].err}")
        return json.loads((self.dir / name).read_text())

    def has(self, name):
        return (self.dir / name).exists()

    def read(self, name):
        return (self.dir / name).read_text() if self.has(name) else ""

    def records(self):
        paths = sorted((self.dir / "state/rankguard/jobs").glob("*.json"))
        return [json.loads(path.read_text()) for path in paths]

    def metrics(self):
        """The samples in job.prom, by name."""
        from prometheus_client.parser import text_string_to_metric_families as parse

        families = parse((self.dir / "job.prom").read_text() if self.has("job.prom") else "")
        samples = [family.samples for family in families if family.samples]
        return {each[0].name.removeprefix("rankguard_"): each for each in samples}

    def metric(self, name):
        return next((sample.value for sample in self.metrics().get(name, ())), None)

    def close(self):
        for job in self.jobs:
            job.destroy()
        self.shared_memory.close()


class Job:
    def __init__(self, box, argv, env, stdin=subprocess.DEVNULL, **options):
        self.box, self.mark, self.argv = box, uuid.uuid4().hex, argv
        self._files = [box.dir / f".{self.mark}.{stream}" for stream in ("out", "err")]
        self.started = time.monotonic()
        with open(self._files[0], "w") as out, open(self._files[1], "w") as err:
            self.process = subprocess.Popen(
                argv,
                env=box.env | env | {"TEST_JOB_MARK": self.mark},
                cwd=box.dir,
                stdin=stdin,
                preexec_fn=box.shared_memory.enter,
                **{"stdout": out, "stderr": err, "start_new_session": True, **options},
            )

    @property
    def out(self):
        return self._files[0].read_text(errors="replace")

    @property
    def err(self):
        return self._files[1].read_text(errors="replace")

    @property
    def said(self):
        return [line for line in self.err.splitlines() if line.startswith("rankguard:")]

    @property
    def record(self):
        return self.box.records()[-1]

    def signal(self, signum):
        self.process.send_signal(signum)

    def survivors(self):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if self.mark.encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    process = psutil.Process(pid)
                    process.info = {"name": process.name()}
                    found.append(process)
        return found

    def finish(self, linger=0, patience=PATIENCE):
        """`linger` is for a command that was killed, and so cannot wait for its own clean-up."""
        try:
            self.code = self.process.wait(patience)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it did not end: {self.argv}\n{self.err}") from None
        self.seconds = time.monotonic() - self.started
        deadline = time.monotonic() + linger
        while (left := self.survivors()) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert not left, f"left running: {left}\n{self.err}"
        if all(job.process.poll() is not None for job in self.box.jobs):
            files = self.box.shared_memory.left()
            files += [path for path in (self.box.dir / "tmp").rglob("*") if path.is_socket()]
            assert not files, f"left behind: {files}\n{self.err}"
        assert "internal error" not in self.err, self.err
        return self

    def expect(self, code, kind=None, rank=..., status=None):
        """Check that the exit code and the record agree, and say this."""
        record = self.record
        cause = record["cause"] or {}
        assert (self.code, record["exit_code"], cause.get("kind")) == (code, code, kind), self.err
        killed = "KILLED" if kind in ("signal", "notice") else "FAILED"
        assert record["status"] == (status or (killed if kind else "FINISHED"))
        assert rank is ... or cause["rank"] == rank, self.err
        assert record["finished_at"]
        assert len([line for line in self.said if not line.startswith("rankguard:   ")]) <= 15
        return self

    def destroy(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
