"""What a C program has printed into glibc's buffer, and would lose to a signal.

This reads glibc's FILE, because no call can flush another process. To run the program under stdbuf
or on a terminal would change how it behaves and how fast it writes. The two fields are part of
glibc's ABI, since putc_unlocked is a macro that uses them. With another C library we read nothing.
"""

import contextlib
import os
import signal
import struct

from rankguard_launcher.system import elf, procfs
from rankguard_launcher.system.procfs import Process

_PUT_AREA = 32  # in a FILE: where the unwritten bytes begin, and then where they end
_MOST = 1 << 20


def take_output(process: Process) -> bytes:
    """If there is any, the process is left stopped, so that it cannot write that too."""
    with contextlib.suppress(OSError, OverflowError, struct.error):
        if stdout := _stdout(process.pid):
            with procfs.memory(process.pid) as memory:
                if _unwritten(memory.fileno(), stdout):
                    process.send(signal.SIGSTOP)
                    return _unwritten(memory.fileno(), stdout)
    return b""


def peek(process: Process) -> bytes:
    """The same, and the process runs on. It may block."""
    with contextlib.suppress(OSError, OverflowError, struct.error):
        if stdout := _stdout(process.pid):
            with procfs.memory(process.pid) as memory:
                return _unwritten(memory.fileno(), stdout)
    return b""


def _stdout(pid: int) -> int | None:
    for line in procfs.read(pid, "maps").splitlines():
        span, *_, path = line.split(None, 5)
        if os.path.basename(path).startswith(("libc.so", "libc-2")):
            library = elf.read(f"/proc/{pid}/root{path}")
            return library.address("_IO_2_1_stdout_", int(span.partition("-")[0], 16))
    return None


def _unwritten(memory: int, stream: int) -> bytes:
    start, end = struct.unpack("PP", os.pread(memory, 16, stream + _PUT_AREA))
    return os.pread(memory, end - start, start) if 0 < end - start <= _MOST else b""
