# run: sh -c 'for try in 1 2; do mpiexec -n 2 python task.py $try && break; done'
# builds: mpich
# forms: alone
# varies: PID \d+
"""The script's first launch fails, and its second works."""

import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
print(sys.argv[1], world.allreduce(1))
sys.exit(4 if sys.argv[1] == "1" else 0)
