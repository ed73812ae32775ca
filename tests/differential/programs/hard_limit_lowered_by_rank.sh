# builds: mpich system
# forms: local
ulimit -n 96 -c 0
python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))'
