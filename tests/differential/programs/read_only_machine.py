# shell: unshare --mount sh -c 'mount -o remount,bind,ro /; cd "$PWD"; exec "$@"' sh "$@"
# varies: rankguard: cannot write the job's record.*\n
# builds: mpich
# forms: local front inside
"""As in a container with a read-only root."""

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
