# builds: mpich system
# forms: local
# run: taskset -c 0 nice -n 5 python task.py
import os

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1), os.sched_getaffinity(0), os.nice(0))
