"""Only rank 0 asks which library there is, and no rank starts it."""

import os

import mpi4py

mpi4py.rc.initialize = False
if (os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"]) == "0":
    from mpi4py import MPI

    print(MPI.get_vendor()[0], MPI.Is_initialized())
