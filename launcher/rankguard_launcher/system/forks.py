"""Starting more of ourselves by fork alone, which saves an interpreter's time and memory.

A child never returns into its parent's code, and uses none of its parent's objects. So it does not
matter that a thread of the parent's was writing a file at that moment.
"""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable, Collection
from typing import NoReturn

from rankguard_launcher.model import codes
from rankguard_launcher.system import procfs

# What was ignored when we started stays so. Python itself ignores PIPE and XFSZ, and we need CHLD.
IGNORED = {n for n in signal.valid_signals() if signal.getsignal(n) == signal.SIG_IGN}
IGNORED -= {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD}
RESET = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP} - IGNORED  # at exec


def start(main: Callable[[], NoReturn], keep: Collection[int] = (), streams: bool = True) -> int:
    """It has no input, every signal blocked, and the descriptors that exec would leave, and `keep`.

    Without `streams` it has none of the job's, since a launcher waits for whatever holds those.
    """
    gc.freeze()  # or collections would copy every page
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            return pid
        try:
            signal.set_wakeup_fd(-1)
            _close_descriptors(keep, streams)
            main()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(codes.LOST)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def retitle(part: str) -> None:
    """Or `pkill -f train.py` would take every one of us, and leave nobody to clean up."""
    title = f"rankguard-{part}".encode()
    with contextlib.suppress(OSError, ValueError):
        with open("/proc/self/comm", "wb") as name:
            name.write(os.fsencode(os.path.basename(sys.executable)))
        begin, end = map(int, procfs.read(os.getpid(), "stat").rpartition(")")[2].split()[45:47])
        with open("/proc/self/mem", "wb", buffering=0) as memory:
            os.pwrite(memory.fileno(), title[: end - begin - 1].ljust(end - begin, b"\0"), begin)


def _close_descriptors(keep: Collection[int], streams: bool) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0,) if streams else (0, 1, 2):
        os.dup2(null, fd)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            if fd > 2 and fd not in keep and not (streams and os.get_inheritable(fd)):
                os.close(fd)
