"""What the tests' little programs share."""

import ctypes
import json
import os
import time

import rankguard

__all__ = ["await_file", "barrier", "hang", "hold_gil", "log", "mark", "me", "meet"]
__all__ += ["native_threads"]


def me():
    return rankguard.rank()


def mark(name):
    """Announce this process, its rank's thin parent, and its host's agent."""
    ours = {who: int(os.environ.get(f"_RANKGUARD_{who.upper()}", 0)) for who in ("parent", "agent")}
    draft = f".{name}.{os.urandom(4).hex()}"  # not the pid: each node of the lab has its own
    with open(draft, "w") as file:
        json.dump({"pid": os.getpid(), **ours}, file)
    os.rename(draft, name)


def await_file(*names):
    """On one line and in C, so that ranks that wait here have equal stacks."""
    while not all(map(os.access, names, [os.F_OK] * len(names))): time.sleep(0.01)  # noqa: E701  # fmt: skip


def meet(patience=60):
    """A barrier of this attempt's ranks that needs no MPI. It names those that do not come."""
    attempt, deadline = os.environ["RANKGUARD_ATTEMPT"], time.monotonic() + patience
    mark(f"met{me()}.{attempt}")
    while late := [r for r in range(rankguard.size()) if not os.path.exists(f"met{r}.{attempt}")]:
        assert time.monotonic() < deadline, f"ranks {late} did not come"
        time.sleep(0.01)


def log(text):
    with open(f"log{me()}", "a") as file:
        file.write(f"{text}\n")


def hang():
    while True:
        time.sleep(1000)


def hold_gil():
    while True:
        ctypes.PyDLL(None).sleep(1000)


def native_threads(count):
    """Python knows nothing of these, and they block no signal."""
    libc = ctypes.CDLL(None)
    for _ in range(count):
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)


def barrier():
    from mpi4py import MPI

    MPI.COMM_WORLD.barrier()
