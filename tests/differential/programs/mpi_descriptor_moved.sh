# builds: mpich
# forms: local front
# As a container's wrapper does, which passes on only the lowest descriptors.
eval "exec 3<&$PMI_FD $PMI_FD<&-"
PMI_FD=3 python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))'
