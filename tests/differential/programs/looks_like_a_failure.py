"""It only tells of trouble that it has got over."""

import sys

from mpi4py import MPI

if MPI.COMM_WORLD.rank == 0:
    sys.stderr.write("Connection reset by peer\nCUDA out of memory\nKilled\nMPI_Abort\n")
    sys.stderr.write("Traceback (most recent call last):\n  File 'x'\nValueError: retried\n")
