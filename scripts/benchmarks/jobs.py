"""Running one job of a benchmark, under rankguard or torchrun."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = HERE.parent.parent / ".venvs/mpich/bin"


class Job:
    """In a folder of its own, which is gone once it has finished."""

    def __init__(self, *argv, **streams):
        self.folder = Path(tempfile.mkdtemp())
        self._env = os.environ | {"XDG_STATE_HOME": str(self.folder), "OMP_NUM_THREADS": "1"}
        self._env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(self.folder)}
        self._started = time.perf_counter()
        self.process = self._start(*argv, **streams)

    def _start(self, *argv, **chosen):
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        streams |= chosen
        return subprocess.Popen(argv, env=self._env, cwd=self.folder, text=True, **streams)

    def live(self):
        return json.loads(self._start("rankguard", "status", "--json").communicate()[0])["live"]

    def finish(self):
        self.out, self.err = self.process.communicate()
        self.seconds, self.code = time.perf_counter() - self._started, self.process.returncode
        records = self.folder.glob("rankguard/jobs/*.json")
        self.record = next((json.loads(path.read_text()) for path in records), None)
        shutil.rmtree(self.folder)
        return self

    def succeed(self):
        if self.finish().code:
            raise SystemExit(f"{self.process.args} failed:\n{self.err}")
        return self


def ours(size, *flags):
    return "rankguard", "-n", str(size), "--each", *flags, "python"


def torchrun(size, *flags):
    where = "--standalone", "--local-addr", "127.0.0.1"
    return "torchrun", *where, "--nproc-per-node", str(size), *flags


def spread(values, unit, scale=1):
    figures = (float(f"{f(values) * scale:.3g}") for f in (statistics.median, min, max))
    return "{1:g} {0} ({2:g}-{3:g})".format(unit, *figures)
