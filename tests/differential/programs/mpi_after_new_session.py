# run: setsid --wait python task.py
# builds: mpich system
# forms: local
import os

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1), os.getsid(0) == os.getpid())
