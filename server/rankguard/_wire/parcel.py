"""Values on their way between the task and the ranks.

A parcel is a pickle and the large buffers that it refers to, which are never copied into it. A
small parcel travels inside its message. A large one follows its message in pieces, and the message
holds only the sizes.
"""

from __future__ import annotations

import mmap
import pickle
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence
    from typing import Any

    Label = bytes | list[int]  # what a message holds of a parcel

SMALL = 128 << 10
PIECE = 32 << 20  # MPI counts in 32 bits, and each piece moved is a sign of progress
_NONE, _PLAIN = pickle.dumps(None, 5), (bool, int, float, str)
LENGTH = struct.Struct("!Q")


def frame(message: object) -> bytes:
    """A message as it goes over a socket: its length, and its pickle."""
    data = pickle.dumps(message, 5)
    return LENGTH.pack(len(data)) + data


def pack(value: object) -> tuple[Label, list[memoryview]]:
    """Return the label, and the parts that must follow it."""
    if value is None:
        return _NONE, []
    if type(value) in _PLAIN and len(data := pickle.dumps(value, 5)) < SMALL:
        return data, []
    return _pack_anything(value)


def _pack_anything(value: object) -> tuple[Label, list[memoryview]]:
    from rankguard._wire import pickler  # here, so that a rank starts without cloudpickle

    parts: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= SMALL:
            parts.append(raw)
        return raw.nbytes < SMALL

    data = pickler.dumps(value, keep_in_band, parts.clear)
    if len(data) < SMALL and not parts:
        return data, parts
    parts.insert(0, memoryview(data))
    return [part.nbytes for part in parts], parts


def unpack(label: Label, parts: Sequence[memoryview]) -> Any:
    if isinstance(label, bytes):
        return pickle.loads(label)
    return pickle.loads(parts[0], buffers=parts[1:])


def allocate(label: Label) -> list[memoryview]:
    """Room for the parts that follow a label. Pages cost nothing until they are filled."""
    return [] if isinstance(label, bytes) else [_fresh(size) for size in label]


def _fresh(size: int) -> memoryview:
    if size < 4 << 20:  # many small mappings would run into vm.max_map_count
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    try:  # noqa: SIM105
        memory.madvise(mmap.MADV_HUGEPAGE)  # page faults are most of the cost of receiving
    except OSError:  # a kernel without huge pages
        pass
    return memoryview(memory)


def pieces(parts: Iterable[memoryview]) -> Iterator[memoryview]:
    for part in parts:
        for start in range(0, part.nbytes, PIECE):
            yield part[start : start + PIECE]
