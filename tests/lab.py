"""A real Slurm cluster in namespaces; see ci/slurm-lab."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import PATIENCE, ROOT, until

PMI = {"mpich": "--mpi=pmi2", "openmpi": "--mpi=pmix", "system": "--mpi=pmix"}
SCRIPT = str(ROOT / "ci/slurm-lab")


def is_possible():
    return os.geteuid() == 0 and shutil.which("slurmctld", path="/usr/sbin:/usr/bin")


class Lab:
    def __init__(self, proctrack="pgid", nodes=3, conf="", gpus=0):
        self.dir = Path(tempfile.mkdtemp(prefix="lab-", dir="/tmp"))
        self.kind, self._is_changed = (proctrack, nodes, conf, gpus), False
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        env = os.environ | {"SLURM_LAB_PROCTRACK": proctrack, "SLURM_LAB_CONF": conf}
        env["SLURM_LAB_GPUS"] = str(gpus)
        subprocess.run([SCRIPT, "up", self.dir, str(nodes)], env=env, check=True, stdout=-3)
        self._hosts = (self.dir / "hosts").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.do("down")
        shutil.rmtree(self.dir)

    def is_as_new(self):
        if self._is_changed or (self.dir / "hosts").read_text() != self._hosts:
            return False
        is_busy = self.do("run", "squeue", "--noheader")
        return not (is_busy or any(map(self._shared_memory, self.nodes)))

    def do(self, verb, *arguments):
        self._is_changed |= verb != "run"
        argv = [SCRIPT, verb, self.dir, *map(str, arguments)]
        return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, cwd="/").stdout

    def spawn(self, box, *argv, **options):
        return box.spawn([SCRIPT, "run", self.dir, *argv], **options)

    def start(self, box, source, *flags, form="inside", srun=("-N3", "-n6"), **options):
        launcher = ["srun", PMI[box.build], *srun]
        words = (
            [*launcher, "rankguard", *flags]
            if form == "inside"
            else ["rankguard", *flags, *launcher]
        )
        return self.spawn(box, *words, "python", box.write(source), **options)

    def submit(self, box, script, *options, env=None):
        """Returns the finished sbatch, whose mark the job's processes carry, and the job's id."""
        (box.dir / "job.sh").write_text(
            script if script.startswith("#!") else f"#!/bin/bash\n{script}"
        )
        argv = "sbatch", "--parsable", "--output=output", *options, "job.sh"
        job = self.spawn(box, *argv, env=env)
        assert job.process.wait() == 0, job.err
        return job, job.out.strip()

    def field(self, job_id, name):
        return re.search(rf"\b{name}=(\S+)", self.do("run", "scontrol", "show", "job", job_id))[1]

    def await_end(self, job_id, patience=2 * PATIENCE + 20):
        endings = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")

        def ended():
            state = self.field(job_id, "JobState")
            requeued = state == "PENDING" and self.field(job_id, "Restarts") != "0"
            return (requeued or state in endings) and state

        return until(ended, f"job {job_id} to end", patience)

    def clear_shared_memory(self):
        for node in self.nodes:
            for path in self._shared_memory(node):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def assert_no_shared_memory(self):
        left = {node: paths for node in self.nodes if (paths := self._shared_memory(node))}
        assert not left, f"left in /dev/shm: {left}"

    def _shared_memory(self, node):
        holder = int((self.dir / f"run/{node}.pid").read_text())
        return list(Path(f"/proc/{holder}/root/dev/shm").iterdir())


class Labs:
    """One worker's clusters. The next test gets the same one, if the last has left it as new."""

    def __init__(self):
        self._idle, self._lent = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for lab in [*self._idle.values(), *self._lent]:
            lab.close()

    def borrow(self, proctrack="pgid", nodes=3, conf="", gpus=0):
        kind = proctrack, nodes, conf, gpus
        self._lent.append(self._idle.pop(kind, None) or Lab(*kind))
        return self._lent[-1]

    def take_back(self):
        while self._lent:
            lab = self._lent.pop()
            if lab.is_as_new() and lab.kind not in self._idle:
                self._idle[lab.kind] = lab
            else:
                lab.close()
