# shell: MPI4PY_FUTURES_MAX_WORKERS=2 "$@"
# ranks: 1
# builds: mpich system
# forms: local
"""The pool is left for the exit handlers to shut down."""

from mpi4py.futures import MPIPoolExecutor

if __name__ == "__main__":
    pool = MPIPoolExecutor()
    print(list(pool.map(abs, [-1, -2, -3])))
