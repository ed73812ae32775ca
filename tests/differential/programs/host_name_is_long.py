# shell: unshare --uts sh -c 'hostname node-7.rack.localhost; exec "$@"' sh "$@"
# builds: mpich system
# forms: local
from mpi4py import MPI

print(MPI.COMM_WORLD.allgather(MPI.Get_processor_name()))
