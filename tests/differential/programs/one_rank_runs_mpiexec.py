# builds: mpich
# forms: local
"""Rank 1 has nothing to do. Rank 0's own MPI job is in MPI nearly all the time."""

import os
import subprocess
import sys
import time

if sys.argv[1:]:
    from mpi4py import MPI

    end = time.monotonic() + 4
    while MPI.COMM_WORLD.bcast(time.monotonic() < end):
        MPI.COMM_WORLD.Barrier()
    print("solved")
elif os.environ["PMI_RANK"] == "0":
    subprocess.run(["mpiexec", "-n", "2", sys.executable, __file__, "solver"], check=True)
