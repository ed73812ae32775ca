# shell: MALLOC_ARENA_MAX=1 MALLOC_PERTURB_=165 GLIBC_TUNABLES=glibc.malloc.tcache_count=0 "$@"
# builds: mpich system
# forms: local
python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))'
