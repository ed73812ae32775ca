"""Where a running thread is, by the library that holds its instruction.

/proc shows that only of a thread that is off its processor. So the rank's parent traps the thread
for a moment, with ptrace, which unlike SIGSTOP tells neither the program nor the program's parent.
"""

import os
import struct
from itertools import islice

from rankguard_launcher.system import procfs

_RUNTIME = ("libc.so", "libc-", "libpthread", "librt", "ld-", "[vdso]")  # called by everyone

Code = list[tuple[int, int, str]]  # the start, end and file name of each stretch


def libraries(pid: int) -> Code:
    found = []
    for line in procfs.read(pid, "maps").splitlines():
        span, mode, *rest = line.split(None, 5)
        if "x" in mode:
            start, end = (int(address, 16) for address in span.split("-"))
            found.append((start, end, os.path.basename("".join(rest[3:]))))
    return found


def library_at(instruction: int, stack: bytes, code: Code) -> tuple[str, bool]:
    """The library, and whether it is only the likely caller of the C library."""

    def library(address: int) -> str:
        return next((name for start, end, name in code if start <= address < end), "")

    if instruction and not (name := library(instruction)).startswith(_RUNTIME):
        return name, False
    names = (library(word) for (word,) in struct.iter_unpack("P", stack[: len(stack) // 8 * 8]))
    callers = [*islice((name for name in names if name and not name.startswith(_RUNTIME)), 3)]
    # libfabric's providers poll by epoll_wait, whose frame in glibc 2.41 keeps stale addresses.
    return next((name for name in callers if name.endswith("-fi.so")), [*callers, ""][0]), True
