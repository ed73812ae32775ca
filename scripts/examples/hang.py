"""A plain mpi4py script with a bug: one rank takes a lock twice, and the others wait for it."""

import random
import threading

from mpi4py import MPI

world, lock = MPI.COMM_WORLD, threading.Lock()


def log(words):
    with lock:
        print(words)


def sample(step):
    with lock:
        hits = sum(random.random() ** 2 + random.random() ** 2 < 1 for _ in range(100_000))
        if (world.rank, step) == (2, 5):
            log("a rare event")
    return hits


for step in range(10):
    total = world.allreduce(sample(step))
    if world.rank == 0:
        log(f"step {step}: pi is about {4 * total / world.size / 100_000}")
