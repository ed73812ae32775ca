"""For a client that has attached, a batch's output streams are sockets to that client."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import io
import os
import select
import socket
import sys
import termios
import time

from rankguard._wire import net

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DIAL_TIMEOUT, _ARRIVAL_WAIT = 10, 2.0


class _Output(io.FileIO):
    """If the client leaves in mid-batch, `print` goes to the job's output and does not raise."""

    def __init__(self, fd: int, own: dict[int, int]) -> None:
        super().__init__(fd, "w", closefd=False)
        self._own = own

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except (ConnectionError, TimeoutError):
            for fd, own in self._own.items():
                os.dup2(own, fd)
            return super().write(data)


class Printing:
    def __init__(self) -> None:
        self._own = {fd: os.dup(fd) for fd in (1, 2)}
        self._key, self._sockets = b"", list[socket.socket]()
        self._flush_c = ctypes.CDLL(None).fflush
        for name in ("stdout", "stderr"):
            old = getattr(sys, name)
            old.flush()
            file = io.BufferedWriter(_Output(old.fileno(), self._own))
            setattr(
                sys, name, io.TextIOWrapper(file, old.encoding, old.errors, line_buffering=True)
            )

    def divert(self, client: tuple[Any, bytes], peer_timeout: float) -> None:
        """If the client has left, the output is the job's."""
        address, key = client
        hangups = select.poll()
        for sock in self._sockets:
            hangups.register(sock, select.POLLIN)
        if key != self._key or hangups.poll(0):
            while self._sockets:
                self._sockets.pop().close()
            self._key = key
            with contextlib.suppress(OSError):
                for fd in self._own:
                    self._sockets.append(net.dial(address, key, _DIAL_TIMEOUT))
                    net.mind_silence(self._sockets[-1], peer_timeout)
                    self._sockets[-1].sendall(bytes([fd]), socket.MSG_NOSIGNAL)
        for fd, sock in zip(self._own, self._sockets, strict=False):
            os.dup2(sock.fileno(), fd)

    def restore(self) -> None:
        """Returns once the client's host has it all, so that it comes before the result."""
        self._flush_c(None)
        for fd, own in self._own.items():
            os.dup2(own, fd)
        deadline = time.monotonic() + _ARRIVAL_WAIT
        while any(map(_is_on_its_way, self._sockets)) and time.monotonic() < deadline:
            time.sleep(0.001)


def _is_on_its_way(sock: socket.socket) -> bool:
    unsent = sock.family != socket.AF_UNIX and fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))
    return bool(unsent and int.from_bytes(unsent, sys.byteorder))
