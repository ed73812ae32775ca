# builds: mpich system
"""A sampling profiler's signals come all through MPI_Init and a wait."""

import signal
import time

signal.signal(signal.SIGPROF, lambda *_: None)
signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
from mpi4py import MPI  # noqa: E402

time.sleep(MPI.COMM_WORLD.rank / 2)
print(MPI.COMM_WORLD.allreduce(1))
signal.setitimer(signal.ITIMER_PROF, 0)
