# shell: echo answer | "$@"
# builds: mpich
# forms: local front
# ranks: 1
"""The parent reads its input only once the spawned process has come and gone."""

import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    MPI.COMM_SELF.Spawn(sys.executable, [__file__]).Disconnect()
    print(input())
else:
    parent.Disconnect()
