# shell: mkdir lib; echo "answer = 42" >lib/own.py; PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=lib "$@"
# builds: mpich openmpi
# forms: local
# ranks: 1
import sys

import own
from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_SELF.Spawn(sys.executable, [__file__])
    print(parent.recv(source=0))
else:
    parent.send(own.answer, 0)
parent.Disconnect()
