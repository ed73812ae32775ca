"""Starting processes, and finding and ending all that descend from them.

This process adopts its orphans and runs one job at a time. So its descendants are exactly that
job's processes, whatever session they have moved to.
"""

import contextlib
import ctypes
import os
import subprocess
import threading
import time

import psutil

from gpu.results import CannotGoOn

_PR_SET_CHILD_SUBREAPER = 36
_starting = threading.Lock()
_closed = threading.Event()


def adopt_orphans():
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt orphans")


def start(argv, folder, environ):
    """Its output goes to the files stdout and stderr in its working folder."""
    with _starting, open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as err:
        if _closed.is_set():
            raise CannotGoOn("the check was stopped")
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        return subprocess.Popen(argv, cwd=folder, env=environ, start_new_session=True, **streams)


def start_no_more():
    _closed.set()
    if _starting.acquire(timeout=1):  # a start that has begun gets to finish
        _starting.release()


def alive():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            # A process whose main thread is a zombie holds its GPU until the last thread is gone.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                found.append(process)
    return found


def names(processes):
    found = []
    for process in processes:
        try:
            found.append(f"{process.name()} (pid {process.pid})")
        except psutil.Error:
            found.append(f"pid {process.pid}")
    return ", ".join(found)


def kill_all(patience):
    """Returns those that KILL has not ended in that many seconds."""
    deadline = time.monotonic() + patience
    while (left := alive()) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return left
