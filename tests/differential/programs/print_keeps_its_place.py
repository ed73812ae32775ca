# shell: "$@" | uniq | wc -l
# builds: mpich
# forms: local inside front
"""Each rank's short report fits its buffer, and so comes out in one piece."""

from mpi4py import MPI

for _ in range(50):
    print("report of rank", MPI.COMM_WORLD.rank)
    MPI.COMM_WORLD.barrier()
