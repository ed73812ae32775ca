# run: sh -c 'for try in 1 2 3; do python task.py $try && break; done'
"""Rank 1 fails twice before it joins, while rank 0 already waits in MPI_Init."""

import os
import sys

if (os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == "1" and sys.argv[1] != "3":
    sys.exit("the data is not there yet")
from mpi4py import MPI

print(sys.argv[1], MPI.COMM_WORLD.allreduce(1))
