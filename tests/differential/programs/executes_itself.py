import os
import sys

turn = int(sys.argv[1]) if sys.argv[1:] else 0
print(turn, flush=True)
if turn < 3:
    os.execv(sys.executable, [sys.executable, __file__, str(turn + 1)])
from mpi4py import MPI  # noqa: E402

print(MPI.COMM_WORLD.allreduce(1))
