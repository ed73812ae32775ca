"""An MPI program that knows nothing of rankguard. Rank 3 fails as the argument says."""

import os
import signal
import subprocess
import sys

from mpi4py import MPI

world, ending = MPI.COMM_WORLD, sys.argv[1]
if ending != "clean":  # something to leave behind
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
world.Barrier()
if world.rank == 3 and ending == "fail":
    sys.exit(7)
if world.rank == 3 and ending == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
total = world.allreduce(world.rank)
if world.rank == 0:
    print("sum", total)
