"""Where a running thread is, by the library that holds its instruction.

/proc shows that only of a thread that is off its processor. So we trap the thread for a moment,
with ptrace, which unlike SIGSTOP tells neither the program nor its parent.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Callable
from itertools import islice

from rankguard_launcher.system import procfs
from rankguard_launcher.system.children import Children

_DETACH, _SEIZE, _INTERRUPT = 17, 0x4206, 0x4207
_RUNTIME = ("libc.so", "libc-", "libpthread", "librt", "ld-", "[vdso]")  # called by everyone
_STACK_READ = 1024


def libraries(pid: int) -> list[tuple[int, int, str]]:
    """The start, end and file name of each stretch of a process's code."""
    found = []
    for line in procfs.read(pid, "maps").splitlines():
        span, mode, *rest = line.split(None, 5)
        if "x" in mode:
            start, end = (int(address, 16) for address in span.split("-"))
            found.append((start, end, os.path.basename("".join(rest[3:]))))
    return found


def locate(
    children: Children,
    tid: int,
    code: list[tuple[int, int, str]],
    done: Callable[[str, bool], object],
) -> bool:
    """Call back with the library, and whether it is only the likely caller of the C library.

    False if the kernel does not let us look.
    """

    def trapped(status: int) -> None:
        if not os.WIFSTOPPED(status):
            done("", True)
            return
        try:
            place = _place(tid, code)
        finally:  # if a signal came before our trap, the thread must still get it
            _ptrace(_DETACH, tid, 0 if status >> 16 else os.WSTOPSIG(status))
        done(*place)

    if not _ptrace(_SEIZE, tid):
        return False
    children.traps[tid] = trapped
    _ptrace(_INTERRUPT, tid)
    return True


def _place(tid: int, code: list[tuple[int, int, str]]) -> tuple[str, bool]:
    def library(address: int) -> str:
        return next((name for start, end, name in code if start <= address < end), "")

    with contextlib.suppress(OSError, ValueError, struct.error):
        stack, instruction = (int(word, 16) for word in procfs.read(tid, "syscall").split()[-2:])
        if not (name := library(instruction)).startswith(_RUNTIME):
            return name, False
        with open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
            words = struct.iter_unpack("P", os.pread(memory.fileno(), _STACK_READ, stack))
        names = (library(word) for (word,) in words)
        callers = [*islice((name for name in names if name and not name.startswith(_RUNTIME)), 3)]
        # libfabric's providers poll by epoll_wait, whose frame in glibc 2.41 keeps stale addresses.
        return next((name for name in callers if name.endswith("-fi.so")), [*callers, ""][0]), True
    return "", True


def _ptrace(request: int, tid: int, data: int = 0) -> bool:
    return bool(ctypes.CDLL(None).ptrace(request, tid, None, ctypes.c_long(data)) == 0)
