# run: sh -c 'python task.py &'
# builds: mpich
# forms: local inside front
"""The wrapper forgets to wait, and the launcher does so for it."""

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
