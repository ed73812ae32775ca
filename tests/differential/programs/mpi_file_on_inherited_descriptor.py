# shell: "$@" 7<>results
# builds: mpich
# forms: local front
import os

from mpi4py import MPI

world = MPI.COMM_WORLD
world.Barrier()
os.pwrite(7, b"%d\n" % world.rank, 2 * world.rank)
