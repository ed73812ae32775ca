# run: dash task.sh
# builds: mpich system
# forms: local
exec 3>/dev/null 4>&3 5>&3
(python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))') | cat
