# run: strace -f -qq -o /dev/null -e trace=none python task.py
# builds: mpich
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
