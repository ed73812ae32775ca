# shell: MPIEXEC_UNIVERSE_SIZE=5 "$@"
# builds: mpich
# forms: local front
from mpi4py import MPI

print(MPI.COMM_WORLD.Get_attr(MPI.UNIVERSE_SIZE))
