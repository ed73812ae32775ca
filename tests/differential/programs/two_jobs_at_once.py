# shell: "$@" >one & "$@" >two; wait $!
# builds: mpich openmpi
# forms: local inside front
"""The first to end must leave the other's files and port alone."""

import os
import time

from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 0:
    try:
        os.mkdir("first")
    except FileExistsError:
        time.sleep(1)
print(world.Dup().allreduce(1))
