# ranks: 1
# builds: mpich system
# forms: local
import os
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    os.mkdir("work")
    info = MPI.Info.Create({"wdir": os.path.abspath("work"), "host": MPI.Get_processor_name()})
    parent = MPI.COMM_SELF.Spawn(sys.executable, [os.path.abspath(__file__)], 1, info)
else:
    print(os.getcwd())
parent.Barrier()
parent.Disconnect()
