# run: sh -c 'python task.py; echo $?'
"""Rank 0's plotting fails, while rank 1 has more to do."""

import time

from mpi4py import MPI

rank = MPI.COMM_WORLD.rank
MPI.Finalize()
if rank == 0:
    raise SystemExit("no display")
time.sleep(1)
