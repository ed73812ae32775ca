# shell: HYDRA_BINDING=user:0,0 "$@"
# builds: mpich
# forms: local front
import os

from mpi4py import MPI

before = os.sched_getaffinity(0)
os.sched_setaffinity(0, range(os.cpu_count()))
print(MPI.COMM_WORLD.allreduce(1), before, os.sched_getaffinity(0))
