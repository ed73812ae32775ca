# shell: ulimit -n 64 -s 512 -v 2000000; "$@"
# builds: mpich oldest newest
# forms: local inside front
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
