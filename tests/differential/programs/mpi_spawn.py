# builds: mpich openmpi
# forms: local inside front
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    children = MPI.COMM_WORLD.Spawn(sys.executable, [__file__], maxprocs=1)
    print(children.allreduce(1))
    children.Disconnect()
else:
    print("child", parent.allreduce(1))
    parent.Disconnect()
