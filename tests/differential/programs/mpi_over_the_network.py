# shell: MPIR_CVAR_NOLOCAL=1 "$@"
# builds: mpich
# forms: local front
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1), MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size)
