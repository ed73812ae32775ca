"""A tool that the rank runs is a world of one, on purpose, and fails."""

import os
import subprocess
import sys

from mpi4py import MPI

env = {k: v for k, v in os.environ.items() if not k.startswith(("PMI", "OMPI", "SLURM", "HYDRA"))}
TOOL = "from mpi4py import MPI; print(MPI.COMM_WORLD.size); raise SystemExit(3)"
if MPI.COMM_WORLD.rank == 0:
    print(subprocess.call([sys.executable, "-c", TOOL], env=env))
print(MPI.COMM_WORLD.allreduce(1))
