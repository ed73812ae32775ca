"""A line between a client and one rank, or the holder: pickles, each behind its length."""

from __future__ import annotations

import pickle
import socket

from rankguard._wire import parcel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_UNCHANGING = frozenset((type(None), bool, int, float, complex, str))


def send(sock: socket.socket, message: object) -> None:
    sock.sendall(parcel.frame(message), socket.MSG_NOSIGNAL)


def receive(sock: socket.socket) -> Any:
    """Reads no further, so a poll tells of the next. Raises OSError, also at the end."""
    (length,) = parcel.LENGTH.unpack(_read(sock, parcel.LENGTH.size))
    return pickle.loads(_read(sock, length))


def fill(sock: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := sock.recv_into(room)):
            raise ConnectionResetError("the other end has closed")
        room = room[count:]


def _read(sock: socket.socket, count: int) -> bytearray:
    fill(sock, memoryview(data := bytearray(count)))
    return data


def freeze(values: tuple[Any, ...]) -> tuple[Any, ...] | bytes:
    """As they are now. Those that cannot change, and are small, need no pickle of their own."""
    for value in values:
        if type(value) not in _UNCHANGING or (type(value) is str and len(value) > 1000):
            from rankguard._wire import pickler

            return pickler.dumps(values, None)
    return values


def thaw(frozen: tuple[Any, ...] | bytes) -> Any:
    return pickle.loads(frozen) if type(frozen) is bytes else frozen
