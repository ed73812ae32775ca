# run: python -S task.py
# ranks: 3
# builds: mpich
# forms: local
"""A rank logs an error that it has handled, and is done. The others go in and out of MPI."""

import os
import sys
import time
import traceback

version = "python{}.{}".format(*sys.version_info)
prefix = os.path.dirname(os.path.dirname(sys.executable))
sys.path.append(f"{prefix}/lib/{version}/site-packages")
os.environ["MPI4PY_LIBMPI"] = f"{prefix}/lib/libmpi.so.12"
from mpi4py import MPI  # noqa: E402

comm = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank == 2)
if comm.size == 1:
    try:
        import no_such_backend  # noqa: F401
    except ImportError:
        traceback.print_exc()
else:
    end, buffer = time.monotonic() + 5, bytearray(1 << 24)
    while comm.bcast(time.monotonic() < end):
        comm.Bcast(buffer)
        sum(range(5_000_000))
    print("solved")
