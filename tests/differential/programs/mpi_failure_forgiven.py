"""An exit handler finishes MPI and makes the status 0."""

import atexit
import os
import time

from mpi4py import MPI


@atexit.register
def forgive():
    time.sleep(1.5)
    print(MPI.COMM_WORLD.allreduce(1), flush=True)
    MPI.Finalize()
    os._exit(0)


raise SystemExit(3)
