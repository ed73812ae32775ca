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
from rankguard_launcher.system import parent, procfs

IGNORED = parent.ignored_signals()  # when we started, which our children inherit
RESET = set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP} - IGNORED  # at exec


def start(main: Callable[[], NoReturn], keep: Collection[int] = ()) -> int:
    """It has no input, every signal blocked, the descriptors that exec would leave, and `keep`."""
    gc.freeze()  # or collections would copy every page
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            return pid
        try:
            signal.set_wakeup_fd(-1)
            _close_descriptors(keep)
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


def discard(fd: int) -> None:
    """Put /dev/null in its place, so that its number stays taken."""
    os.dup2(null := os.open(os.devnull, os.O_RDWR), fd, inheritable=fd <= 2)
    os.close(null)


def inheritable() -> list[int]:
    """Our descriptors that exec would leave, past the standard streams."""
    return [fd for fd, is_inherited in _descriptors() if is_inherited]


def _close_descriptors(keep: Collection[int]) -> None:
    discard(0)
    for fd, is_inherited in _descriptors():
        if not is_inherited and fd not in keep:
            os.close(fd)


def _descriptors() -> list[tuple[int, bool]]:
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own
            found += [(fd, os.get_inheritable(fd))] if fd > 2 else []
    return found
