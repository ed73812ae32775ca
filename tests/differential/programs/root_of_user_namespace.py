# shell: unshare --user --map-root-user "$@"
# builds: mpich system
# forms: local
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
