import runpy
import sys

from mpi4py import MPI

if __name__ == "__main__":
    try:
        runpy.run_path(__file__, run_name="tool")
    except SystemExit as error:
        print(error.code, MPI.COMM_WORLD.allreduce(1))
else:
    sys.exit(9)
