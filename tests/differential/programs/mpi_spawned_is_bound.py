# shell: HYDRA_BINDING=user:0,0,0 "$@"
# builds: mpich
# forms: local front
import os
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_WORLD.Spawn(sys.executable, [__file__])
os.write(1, b"%d\n" % len(os.sched_getaffinity(0)))
parent.Barrier()
parent.Disconnect()
