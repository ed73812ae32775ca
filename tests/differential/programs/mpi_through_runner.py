# run: python -m mpi4py -rc thread_level=single task.py
import sys

from mpi4py import MPI

try:
    sys.exit(2)
except SystemExit:
    print(MPI.COMM_WORLD.allreduce(1), MPI.Query_thread())
sys.exit(0)
