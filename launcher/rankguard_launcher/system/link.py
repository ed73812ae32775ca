"""A socket on the loop that never blocks: a Stream of bytes, or a Link of JSON lines."""

import contextlib
import json
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from rankguard_launcher.system.loop import Loop


def _ignore(*_: object) -> None:
    pass


class Stream:
    def __init__(self, loop: Loop, sock: socket.socket) -> None:
        self.socket = sock
        self.on_data: Callable[[bytes], object] = _ignore
        self.on_close: Callable[[], object] = _ignore  # not called after our own `close`
        self.on_release: Callable[[], object] = _ignore  # called however it closes
        self.fds: list[int] = []  # received, and ours until someone takes them
        self.closed = False
        self._loop = loop
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._is_finishing = False
        self._blocked, self._is_local = False, sock.family == socket.AF_UNIX
        sock.setblocking(False)
        loop.watch(sock.fileno(), self.read)

    @property
    def flushed(self) -> bool:
        return not self._outbox

    def write(self, data: bytes, fds: Sequence[int] = ()) -> None:
        """The descriptors are closed once they are sent."""
        self._outbox.append((data, list(fds)))
        if self.closed:
            self._discard()
        elif not self._blocked:
            self._flush()

    def read(self) -> bool:
        """Read once; False if there was nothing."""
        if self.closed:
            return False
        try:
            data, fds = self._receive()
        except BlockingIOError:
            return False
        except OSError:
            data, fds = b"", []
        for fd in fds:
            os.set_inheritable(fd, False)
        self.fds += fds
        if data:
            self.on_data(data)
        else:
            self.fail()
        return bool(data)

    def drain(self) -> None:
        """Read all that has been sent so far, but do not chase a peer that goes on writing."""
        for _ in range(1000):
            if not self.read():
                return

    def finish(self) -> None:
        """Send what is left, and then an end. To close at once could lose some of that."""
        self.on_data, self.on_close, self._is_finishing = _ignore, _ignore, True
        if not self.closed:
            self._flush()

    def fail(self) -> None:
        if not self.closed:
            self.close()
            self.on_close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.forget(self.socket.fileno())
            self.socket.close()
            self.on_release()
            self._discard()
            while self.fds:
                os.close(self.fds.pop())

    def _receive(self) -> tuple[bytes, list[int]]:
        if self._is_local:
            return socket.recv_fds(self.socket, 1 << 16, 16)[:2]
        return self.socket.recv(1 << 16), []

    def _flush(self) -> None:
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                sent = socket.send_fds(self.socket, [data], fds) if fds else self.socket.send(data)
            except BlockingIOError:
                break
            except OSError:  # what the peer sent before it left is still to be read
                self._discard()
                break
            while fds:
                os.close(fds.pop())
            if sent < len(data):
                self._outbox[0] = data[sent:], []
            else:
                self._outbox.popleft()
        if self._is_finishing and not self._outbox:
            with contextlib.suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
        if self._blocked != bool(self._outbox):
            self._blocked = not self._blocked
            self._loop.watch(
                self.socket.fileno(), self.read, self._flush if self._blocked else None
            )

    def _discard(self) -> None:
        while self._outbox:
            for fd in self._outbox.popleft()[1]:
                os.close(fd)


def json_line(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Link(Stream):
    def __init__(self, loop: Loop, sock: socket.socket, limit: int = 64 << 20) -> None:
        super().__init__(loop, sock)
        self.on_message: Callable[[Any], object] = _ignore
        self.on_data = self._split
        self.limit = limit
        self._buffer = bytearray()

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        self.write(json_line(message), fds)

    def _split(self, data: bytes) -> None:
        self._buffer += data
        while not self.closed and (end := self._buffer.find(b"\n")) >= 0:
            try:
                message = json.loads(self._buffer[:end].decode())
            except (ValueError, RecursionError):
                self.fail()
                return
            del self._buffer[: end + 1]
            self.on_message(message)
            if self.on_data != self._split:  # the rest is raw
                if self._buffer:
                    self.on_data(bytes(self._buffer))
                return
        if len(self._buffer) > self.limit:
            self.fail()
