# ranks: 1
# builds: mpich system
# forms: local
import sys

from mpi4py import MPI

depth, parent = int(sys.argv[1]) if sys.argv[1:] else 0, MPI.Comm.Get_parent()
below = 0
if depth < 2:
    child = MPI.COMM_SELF.Spawn(sys.executable, [__file__, str(depth + 1)])
    below = child.recv(source=0)
    child.Disconnect()
if depth:
    parent.send(below + 1, 0)
    parent.Disconnect()
else:
    print(below)
