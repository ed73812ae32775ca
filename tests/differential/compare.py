"""Runs one command with and without rankguard, and notes all that can be seen of each run."""

import os
import shutil
from dataclasses import dataclass

from harness import PATIENCE, Sandbox, mpirun, until
from lab import PMI


@dataclass(frozen=True)
class Way:
    """How a job is started.

    local, inside, front     as in the harness, against the build's mpirun
    srun_inside, srun_front  the same on the Slurm lab, against srun
    torchrun                 `rankguard -n`, against torchrun
    alone                    one rank, against the command by itself
    """

    build: str
    form: str

    def __str__(self):
        return f"{self.build}-{self.form}"

    @property
    def on_slurm(self):
        return self.form.startswith("srun")

    def bare(self, ranks):
        if self.form == "alone":
            return []
        if self.form == "torchrun":
            return ["torchrun", "--standalone", f"--nproc-per-node={ranks}", "--no-python"]
        if self.on_slurm:
            return ["srun", PMI[self.build], f"--nodes={min(ranks, 2)}", f"--ntasks={ranks}"]
        return [*self.mpirun(), "-n", str(ranks)]

    def guarded(self, ranks, flags=()):
        rankguard = ["rankguard", *flags]
        if self.form in ("local", "torchrun"):
            return [*rankguard, "-n", str(ranks)]
        if self.form.endswith("inside"):
            return [*self.bare(ranks), *rankguard]
        return [*rankguard, *self.bare(ranks)]

    def mpirun(self):
        # Every build but these has MPICH, in its own venv.
        return mpirun(self.build) if self.build in ("openmpi", "system") else ["mpirun"]


@dataclass(frozen=True)
class Outcome:
    code: int
    out: bytes
    err: bytes
    files: dict
    survivors: list


def contents(folder):
    """The type, permissions and bytes of everything under a folder."""
    return {
        path: (oct(path.lstat().st_mode), path.read_bytes() if path.is_file() else None)
        for path in folder.rglob("*")
    }


def observe(seed, way, argv, lab=None, settle=False, patience=PATIENCE):
    """Run in a fresh copy of the folder `seed`, always at one path so that paths agree.

    With `settle`, the files are read once what the command left running has ended too.
    """
    folder = seed.with_name("job")
    shutil.copytree(seed, folder)
    box = Sandbox(folder, way.build)
    try:
        if box.shm:
            box.shm.chmod(0o1777)
        with open(seed.with_name("out"), "w+b") as out, open(seed.with_name("err"), "w+b") as err:
            # torchrun would set the second, and say so.
            argv = ["env", "-uPYTHONPATH", "-uRANKGUARD_SERVE", "OMP_NUM_THREADS=1", *argv]
            options = {"stdout": out, "stderr": err}
            job = lab.spawn(box, *argv, **options) if lab else box.spawn(argv, **options)
            code = job.process.wait(patience)
        if settle:
            until(lambda: not job.survivors(), "the job's last processes")
        survivors = job.survivors()
        others = ("state", f".{job.mark}", "tmp/torchelastic_")  # ours, the harness's, torchrun's
        files = {
            name: content
            for path, content in contents(folder).items()
            if not (name := os.path.relpath(path, folder)).startswith(others)
        }
        for path, content in contents(box.shm).items() if box.shm else ():
            files[f"/dev/shm/{path.relative_to(box.shm)}"] = content
        out, err = (seed.with_name(name).read_bytes() for name in ("out", "err"))
        return Outcome(code, out, err, files, survivors)
    finally:
        box.close()
        shutil.rmtree(folder)
