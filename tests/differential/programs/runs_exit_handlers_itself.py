import atexit
import os

from mpi4py import MPI

atexit.register(print, "early")
atexit._run_exitfuncs()
print(MPI.COMM_WORLD.allreduce(1), flush=True)
MPI.Finalize()
os._exit(0)
