# run: sh -c 'python task.py || echo "status $?"'
# ranks: 3
# builds: mpich
# forms: local
"""A rank is done early, with a status that its wrapper expects. The others go in and out of MPI."""

import sys
import time

from mpi4py import MPI

comm = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank == 2)
if comm.size == 1:
    sys.exit(3)
end, buffer = time.monotonic() + 5, bytearray(1 << 24)
while comm.bcast(time.monotonic() < end):
    comm.Bcast(buffer)
    sum(range(5_000_000))
print("solved")
