# builds: mpich openmpi
# forms: local
"""The ranks hand their result to a spawned process, and leave while it still works."""

import sys
import time
from pathlib import Path

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    children = MPI.COMM_WORLD.Spawn(sys.executable, [__file__], maxprocs=1)
    children.allreduce(1)
    children.Disconnect()
else:
    total = parent.allreduce(1)
    parent.Disconnect()
    MPI.Finalize()
    end = time.monotonic() + 8
    while time.monotonic() < end:
        sum(range(100_000))
        time.sleep(0.01)
    Path("result").write_text(f"{total}\n")
    print("written")
