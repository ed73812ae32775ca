# forms: local inside front
import os
import signal
import time

from mpi4py import MPI

seen, world = set(), MPI.COMM_WORLD
signals = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}
for signum in signals:
    signal.signal(signum, lambda signum, _: seen.add(signum))
peer = world.allgather(os.getpid())[1 - world.rank]
for signum in signals:
    os.kill(peer, signum)
while seen != signals:
    time.sleep(0.01)
print(world.allreduce(len(seen)))
