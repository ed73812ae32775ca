# shell: cp task.py /dev/shm; cd /dev/shm; TMPDIR=/dev/shm "$@"
# builds: mpich system
# forms: local inside front
from mpi4py import MPI

with open(f"mpi_result.{MPI.COMM_WORLD.rank}", "w") as file:
    print(MPI.COMM_WORLD.allreduce(1), file=file)
