"""A process's connection to the supervisor of its rank: lines of JSON, with descriptors."""

from __future__ import annotations

import json
import os
import socket

from rankguard._wire import job, peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_MAX_TEXT = 32_000


def abridged(text: str) -> str:
    """Cut the middle out of a text that is too long to pass between supervisors."""
    if len(text) <= _MAX_TEXT:
        return text
    half = _MAX_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MAX_TEXT} characters left out]\n{text[-half:]}"


class Channel:
    """Callers on several threads take turns by a lock of their own."""

    def __init__(
        self,
        purpose: str,
        *details: object,
        fds: Sequence[int] = (),
        at: tuple[str, str] | None = None,
    ) -> None:
        """`at` is the supervisor's address and token, for a process that it has not started."""
        address, token = at or (job.address, job.token)
        self.socket = socket.socket(socket.AF_UNIX)
        self.fds: list[int] = []
        self._buffer = b""
        try:
            self.socket.settimeout(None)  # whatever default the program has set
            self.socket.connect("\0" + address)
            if not peer.is_us(self.socket):
                raise ConnectionRefusedError("rankguard's socket belongs to another user")
            hello = json.dumps([token, purpose, *details]) + "\n"
            socket.send_fds(self.socket, [hello.encode()], fds)
        except OSError:
            self.socket.close()
            raise

    @classmethod
    def over(cls, sock: socket.socket) -> Channel:
        """On a socket to someone who passes the messages on."""
        channel = cls.__new__(cls)
        channel.socket, channel.fds, channel._buffer = sock, [], b""
        return channel

    def send(self, *message: object) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def has_message(self) -> bool:
        return b"\n" in self._buffer

    def receive(self) -> list[Any]:
        """Wait for a message. Descriptors that came with it are added to `fds`."""
        while not self.has_message():
            data, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, 8)
            if not data:
                raise ConnectionResetError("the supervisor is gone")
            for fd in fds:
                os.set_inheritable(fd, False)
            self.fds += fds
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        message: list[Any] = json.loads(line)
        return message
