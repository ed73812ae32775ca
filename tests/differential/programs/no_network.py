# shell: unshare --net --uts sh -c 'ip link set lo up; hostname unknown.invalid; exec "$@"' sh "$@"
# builds: mpich
# forms: local inside front
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
