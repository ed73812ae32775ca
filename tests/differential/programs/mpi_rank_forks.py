# builds: mpich oldest newest
"""Forked children of a rank fail in several ways."""

import multiprocessing
import os
import signal

from mpi4py import MPI

for target, args in ((os._exit, [3]), (signal.raise_signal, [signal.SIGKILL]), (exit, [4])):
    child = multiprocessing.get_context("fork").Process(target=target, args=args)
    child.start()
    child.join()
    print(child.exitcode, flush=True)
print(MPI.COMM_WORLD.allreduce(1))
