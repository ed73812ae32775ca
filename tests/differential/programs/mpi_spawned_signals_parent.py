# ranks: 1
# builds: mpich system
# forms: local
import os
import signal
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("heard"))
    parent = MPI.COMM_SELF.Spawn(sys.executable, [__file__, str(os.getpid())])
    while not heard:
        os.sched_yield()
    print(heard)
else:
    os.kill(int(sys.argv[1]), signal.SIGUSR1)
parent.Barrier()
parent.Disconnect()
