# run: sh -c 'mpiexec -n 2 python task.py 1 >/dev/null || mpiexec -n 2 python task.py 2'
# builds: mpich
# forms: alone
"""The script's first launch fails, and its second works."""

import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
print(sys.argv[1], world.allreduce(1))
sys.exit(4 if sys.argv[1] == "1" else 0)
