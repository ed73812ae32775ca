# run: sh -c 'python task.py 2>&1 | sed -u "s/^/rank: /" | tee -a log >/dev/null; sleep 0.2'
import sys

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
sys.exit(1)
