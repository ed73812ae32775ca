# shell: echo 'print(MPI.COMM_WORLD.allreduce(answer))' | "$@"
# run: python -i task.py
# ranks: 1
# builds: mpich oldest newest
from mpi4py import MPI

answer = MPI.COMM_WORLD.size
raise ValueError("look at it")
