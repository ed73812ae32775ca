# flags: --stop-timeout 1 --term-grace 1 --shutdown-grace 1
# builds: mpich newest
"""A thread and an exit handler work on for longer than a job that is ending may."""

import atexit
import sys
import threading
import time

from mpi4py import MPI

if MPI.COMM_WORLD.rank == 0:
    threading.Timer(1.5, print, ["thread"]).start()
    atexit.register(lambda: (time.sleep(1.5), print("handler")))
sys.exit(0)
