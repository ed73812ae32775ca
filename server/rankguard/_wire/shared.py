"""Large values in a file in memory, of which the processes on one host all use one copy.

Each maps it privately, so a page is copied only when that process writes to it. The file has no
name, and goes with its last user.
"""

from __future__ import annotations

import mmap
import os

from rankguard._wire import memfd, parcel
from rankguard._wire.net import network_namespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

WORTH_A_FILE = 4 << 20  # less is copied, or many values would run into vm.max_map_count
NO_FILE = 0, -1, 0  # in place of a handle, for values that are larger than `ulimit -f`
_ALIGNMENT, _PAGE = 64, 1 << 16  # the largest that Linux has


def host() -> str:
    """Processes with the same may be able to open each other's files."""
    return f"{network_namespace()}/{os.stat('/proc/self/ns/pid').st_ino}"


def handle(fd: int) -> tuple[int, int, int]:
    return os.getpid(), fd, os.fstat(fd).st_ino


def borrow(pid: int, fd: int, inode: int) -> int:
    """Open another process's file by its handle. Raises OSError."""
    if os.stat(path := f"/proc/{pid}/fd/{fd}").st_ino != inode:
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDONLY)


def span(sizes: Iterable[int]) -> int:
    """The room that one parcel takes in a file."""
    return _round(sum(_round(size, _ALIGNMENT) for size in sizes), _PAGE)


def create(size: int) -> int:
    fd = memfd.create("rankguard-value")
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def write(parcels: Sequence[Sequence[memoryview]]) -> int:
    """A new file with these, each given by its parts, one after another."""
    fd, start = create(sum(span(map(len, parts)) for parts in parcels)), 0
    try:
        for parts in parcels:
            for part, at in zip(parts, _offsets(map(len, parts), start), strict=False):
                while part:
                    written = os.pwrite(fd, part, at)
                    part, at = part[written:], at + written
            start += span(map(len, parts))
    except BaseException:
        os.close(fd)
        raise
    return fd


def parts(fd: int, start: int, sizes: list[int], to_fill: bool = False) -> list[memoryview]:
    """Of the parcel at `start`. Only with `to_fill` does a write reach the file."""
    length = span(sizes)
    if length < WORTH_A_FILE and not to_fill:
        copies = parcel.allocate(sizes)
        for copy, at in zip(copies, _offsets(sizes, start), strict=False):
            os.preadv(fd, [copy], at)
        return copies
    whole = _map(fd, start, length, mmap.MAP_SHARED if to_fill else mmap.MAP_PRIVATE)
    return [whole[at : at + size] for size, at in zip(sizes, _offsets(sizes, 0), strict=False)]


def _round(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _offsets(sizes: Iterable[int], start: int) -> list[int]:
    offsets = [start]
    for size in sizes:
        offsets.append(offsets[-1] + _round(size, _ALIGNMENT))
    return offsets


def _map(fd: int, start: int, length: int, kind: int) -> memoryview:
    """Python's own mmap would hold a descriptor for as long as the value lives."""
    import ctypes
    import weakref

    libc, long = ctypes.CDLL(None), ctypes.c_long
    libc.mmap.restype = long
    address = libc.mmap(None, long(length), mmap.PROT_READ | mmap.PROT_WRITE, kind, fd, long(start))
    if address == -1:
        raise MemoryError
    memory = (ctypes.c_ubyte * length).from_address(address)
    weakref.finalize(memory, libc.munmap, long(address), long(length)).atexit = False
    return memoryview(memory).cast("B")
