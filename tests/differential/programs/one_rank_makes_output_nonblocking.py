# shell: "$@" | { sleep 1.5; wc -c; }
# builds: mpich
# forms: local
"""Event loops do this to their own standard output."""

import os
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 0:
    os.set_blocking(1, False)
world.barrier()
if world.rank == 1:
    sys.stdout.write("x" * 1_000_000)
