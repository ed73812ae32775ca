# builds: mpich
# forms: local inside front
"""An ensemble: each rank launches an MPI job of its own."""

import subprocess
import sys

from mpi4py import MPI

if sys.argv[1:]:
    print("member of", MPI.COMM_WORLD.allreduce(1))
else:
    if MPI.COMM_WORLD.rank == 0:
        subprocess.run(["mpiexec", "-n", "3", sys.executable, __file__, "member"], check=True)
    print(MPI.COMM_WORLD.allreduce(1))
