# run: sh -c 'python task.py || echo "carried on after $?"; sleep 1.5'
"""Every rank fails together, and the wrapper expects that."""

import sys

from mpi4py import MPI

MPI.COMM_WORLD.barrier()
sys.exit(3)
