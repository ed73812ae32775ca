# shell: "$@" 7>results
# builds: mpich
# forms: local front
import os
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_WORLD.Spawn(sys.executable, [__file__])
else:
    os.write(7, b"from the child\n")
parent.Barrier()
parent.Disconnect()
