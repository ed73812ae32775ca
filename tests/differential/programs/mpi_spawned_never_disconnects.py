# builds: mpich openmpi
# forms: local
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_WORLD.Spawn(sys.executable, [__file__])
sys.stdout.write(f"{parent.allreduce(1)}\n")
