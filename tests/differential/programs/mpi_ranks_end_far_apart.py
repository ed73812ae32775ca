# flags: --shutdown-grace 1 --stop-timeout 1 --term-grace 1
# builds: mpich openmpi system
"""One rank waits in MPI_Finalize for longer than any of the deadlines of a job that is ending."""

import time

from mpi4py import MPI

if MPI.COMM_WORLD.rank == 1:
    time.sleep(3.5)
print(MPI.COMM_WORLD.rank)
