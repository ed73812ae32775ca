# run: bash -c 'exec 200>lock 3>&1 4>&2; flock -s 200; python task.py'
# builds: mpich
"""200 is the number in flock's manual, and so in most scripts that take a lock."""

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
