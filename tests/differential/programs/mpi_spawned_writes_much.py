# shell: "$@" | { sleep 2; cksum; }
# ranks: 1
# builds: mpich system
# forms: local
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_WORLD.Spawn(sys.executable, [__file__], maxprocs=1)
else:
    print("line\n" * 40_000, flush=True)
parent.Barrier()
parent.Disconnect()
