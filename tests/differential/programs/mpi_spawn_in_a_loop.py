# ranks: 1
# builds: mpich openmpi
# forms: local
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    for number in range(3):
        child = MPI.COMM_SELF.Spawn(sys.executable, [__file__])
        print(child.sendrecv(number, 0))
        child.Disconnect()
else:
    parent.send(parent.recv(source=0) ** 2, 0)
    parent.Disconnect()
