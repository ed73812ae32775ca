"""A signal for a process's main thread, the only one in which Python is sure to act on it.

The kernel prefers that thread too, unless it is stopped or traced just then.
"""

import ctypes

from rankguard_launcher.system.procfs import Process

_tgkill = getattr(ctypes.CDLL(None), "tgkill", None)  # since glibc 2.30


def send(child: Process, signum: int) -> None:
    """Only to a process whose exit has yet to be reported, so that the number is still its own."""
    if _tgkill and child.refreshed() and not child.has("SigBlk", signum):
        _tgkill(child.pid, child.pid, signum)
    else:  # another thread may be waiting for it
        child.send(signum)
