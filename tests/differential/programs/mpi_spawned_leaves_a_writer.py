# ranks: 1
# builds: mpich
# forms: local front
import subprocess
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_SELF.Spawn(sys.executable, [__file__])
else:
    subprocess.Popen("sleep 1; echo late", shell=True)
parent.Barrier()
parent.Disconnect()
