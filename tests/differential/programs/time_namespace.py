# shell: unshare --time --monotonic 1000000 --boottime 1000000 --fork "$@"
# builds: mpich
# forms: local front
import time

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1), time.monotonic() > 1_000_000)
