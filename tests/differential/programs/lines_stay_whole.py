# forms: local inside front
# builds: mpich
# shell: "$@" | sort | uniq -c
"""Two ranks write long records, one call for each, to a reader that they share."""

import os

from mpi4py import MPI

for _ in range(100):
    os.write(1, b"%d" % MPI.COMM_WORLD.rank * 2000 + b"\n")
    MPI.COMM_WORLD.barrier()
