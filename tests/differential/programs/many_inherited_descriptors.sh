# shell: for n in 3 4 5 6 10 11 12 873 874; do eval "exec $n>>log$n"; done; "$@"
# builds: mpich
# forms: local front
for n in 3 4 5 6 10 11 12 873 874; do echo "to $n" >&$n; done
python -c 'from mpi4py import MPI; MPI.COMM_WORLD.Barrier()'
