# builds: system openmpi
import os

from mpi4py import MPI

print(MPI.COMM_WORLD.size, flush=True)
MPI.Finalize()
os.execvp("echo", ["echo", "analysis"])
