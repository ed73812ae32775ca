# shell: env --block-signal=USR1,USR2,WINCH,PIPE --ignore-signal=INT,QUIT,TTOU "$@"
# builds: mpich system
# forms: local
python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))'
