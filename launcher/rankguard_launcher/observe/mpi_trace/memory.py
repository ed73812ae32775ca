"""The shared memory that trace.c writes. The rank goes on while we read it."""

import mmap
import os
import struct
import time
from typing import Any, NamedTuple

from rankguard._wire import memfd

UNUSED, MISFIT, RUNNING, FINALIZING, FINISHED = range(5)
_ROLES = ("unknown", "sends", "receives", "joins")
_HEAD, _OPERATION = struct.Struct("6i8q"), struct.Struct("iiIiq")
_NAME, _COMM, _TALLY = struct.Struct("32s"), struct.Struct("Iiiiq16i"), struct.Struct("QIi")
_TABLES = {_OPERATION: 64, _NAME: 128, _COMM: 256, _TALLY: 4096}  # in this order, after the head
_RECENT = 8
_SIZE = _HEAD.size + sum(row.size * count for row, count in _TABLES.items())
_LATELY = 2.0  # a rank that has come out of a call this recently is not stuck


class Head(NamedTuple):
    state: int
    call: int
    operation_count: int
    waits_for_any: int
    other_threads: int
    has_lost_count: int
    calls: int
    time_inside: int
    began_at: int
    entered_at: int
    left_at: int
    polled_at: int
    processor_outside: int
    thread: int


class Memory:
    def __init__(self) -> None:
        fd = memfd.create("rankguard-mpi-trace")
        os.ftruncate(fd, _SIZE)
        self.path = f"/proc/{os.getpid()}/fd/{fd}"
        self._bytes = mmap.mmap(fd, _SIZE)

    def clear(self) -> None:
        self._bytes[: _HEAD.size] = bytes(_HEAD.size)

    @property
    def head(self) -> Head:
        return Head(*_HEAD.unpack_from(self._bytes))

    def times(self) -> tuple[float, float]:
        """The seconds from MPI_Init to now or to MPI_Finalize, and those of them in MPI."""
        head = self.head
        end = head.entered_at if head.state >= FINALIZING else time.monotonic_ns()
        inside = head.time_inside + (end - head.entered_at if head.call else 0)
        return (end - head.began_at) / 1e9, inside / 1e9

    def facts(self) -> dict[str, Any]:
        """As rules/hang/mpi_calls.py wants them."""
        head, lately = self.head, time.monotonic_ns() - _LATELY * 1e9
        names = [name.rstrip(b"\0").decode() for (name,) in self._rows(_NAME)]
        operations = self._rows(_OPERATION)[: head.operation_count] if head.call else []
        return {
            "call": "MPI_Finalize" if head.state == FINALIZING else names[head.call],
            "operations": [(_ROLES[role], names[call], *more) for role, call, *more in operations],
            "waits_for_any": bool(head.waits_for_any),
            "is_active": head.state == RUNNING and head.left_at > lately,
            "polls": head.state == RUNNING and (head.polled_at > lately or head.other_threads > 0),
            "comms": [_comm(row, names) for row in self._rows(_COMM) if row[0]],
            "tallies": None if head.has_lost_count else list(map(_tally, self._used_tallies())),
        }

    def _used_tallies(self) -> list[tuple[Any, ...]]:
        return [row for row in self._rows(_TALLY) if row[0]]

    def _rows(self, wanted: struct.Struct) -> list[tuple[Any, ...]]:
        start = _HEAD.size
        for row, count in _TABLES.items():
            if row is wanted:
                break
            start += row.size * count
        return list(wanted.iter_unpack(self._bytes[start : start + wanted.size * _TABLES[wanted]]))


def _comm(row: tuple[Any, ...], names: list[str]) -> tuple[Any, ...]:
    id, rank, size, made_by, entered, *ring = row
    numbers = range(max(entered - _RECENT + 1, 1), entered + 1)
    recent = [(n, names[ring[n % _RECENT * 2]], ring[n % _RECENT * 2 + 1]) for n in numbers]
    return id, rank, size, names[made_by], entered, recent


def _tally(row: tuple[Any, ...]) -> tuple[Any, ...]:
    key, count, last_tag = row
    return _ROLES[1 if key & 1 else 2], key >> 32, (key >> 8 & 0xFFFFFF) - 1, last_tag, count
