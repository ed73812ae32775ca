# shell: HYDRA_DEMUX=select "$@"
# builds: mpich
# forms: local front
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
