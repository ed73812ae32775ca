# flags: --startup-timeout 20 --shutdown-grace 1
"""Rank 1 prepares the data first, and then starts MPI on a thread."""

import os
import threading
import time


def main():
    from mpi4py import MPI

    print(MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size, MPI.COMM_WORLD.allreduce(1))
    MPI.Finalize()


if (os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == "1":
    time.sleep(2)
threading.Thread(target=main).start()
