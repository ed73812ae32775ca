# builds: mpich openmpi
# forms: local
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
is_child = parent != MPI.COMM_NULL
other = parent if is_child else MPI.COMM_WORLD.Spawn(sys.executable, [__file__])
merged = other.Merge(is_child)
names = merged.allgather(MPI.Get_processor_name())
if merged.rank == 0:
    print(names)
merged.Free()
other.Disconnect()
