"""C code prints an exception and goes on, as an import beside an old optional package does."""

import ctypes
import time

from mpi4py import MPI

if MPI.COMM_WORLD.rank == 0:
    ctypes.pythonapi.PyRun_SimpleString(b"1/0")
    time.sleep(1.5)
print(MPI.COMM_WORLD.allreduce(1))
