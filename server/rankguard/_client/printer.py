"""Shows what ranks print in a client that has attached: in a notebook, in the calling cell."""

from __future__ import annotations

import codecs
import contextlib
import contextvars
import os
import select
import sys
import threading

from rankguard._wire import net

_PATIENCE_MS = 100  # for the end of a line
_READS_AT_ONCE = 256


class _Stream:
    def __init__(self, number: int) -> None:
        self.number, self.held = number, ""  # a rank says the number first
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode


class Printer:
    def __init__(self, pipes: dict[int, int] | None = None) -> None:
        """`pipes` are more descriptors to read, each with the standard stream that it is for."""
        self.last_errors = ""
        self._key = os.urandom(32)
        self._gate = None if pipes else net.Gate(self._key)
        self._streams = {fd: _Stream(number) for fd, number in (pipes or {}).items()}
        self._stopped, self._stop = os.pipe()
        self._poller = select.epoll()
        for fd in (*self._streams, self._stopped, *([self._gate.fileno()] if self._gate else [])):
            self._poller.register(fd, select.EPOLLIN)
        self._context, self._lock = contextvars.copy_context(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="rankguard", daemon=True)
        self._thread.start()

    def expect(self) -> tuple[net.Address, bytes] | None:
        """A call begins, and its context tells Jupyter the cell. Returns where ranks may print."""
        self._context = contextvars.copy_context()
        return (self._gate.address, self._key) if self._gate else None

    def drain(self) -> None:
        with self._lock:
            for _ in range(_READS_AT_ONCE):
                if self._poller.closed or not self._read():
                    break
            for stream in self._streams.values():
                self._show(stream, len(stream.held))

    def stop(self) -> None:
        if not self._poller.closed:
            os.write(self._stop, b"!")
            self._thread.join()
            self.drain()
            with self._lock:
                self.abandon()

    def abandon(self) -> None:
        if not self._poller.closed:
            for fd in (*self._streams, self._stopped, self._stop):
                os.close(fd)
            self._streams = {}
            self._poller.close()
            if self._gate:
                self._gate.close()

    def _run(self) -> None:
        while True:
            is_holding = any(stream.held for stream in list(self._streams.values()))
            ready = self._poller.poll(_PATIENCE_MS / 1000 if is_holding else None)
            if self._stopped in dict(ready):
                return
            if ready:
                with self._lock:
                    self._read()
            else:
                self.drain()

    def _read(self) -> bool:
        ready = [fd for fd, _ in self._poller.poll(0) if fd != self._stopped]
        for fd in ready:
            if fd in self._streams:
                self._read_from(fd, self._streams[fd])
            for sock in self._gate.admit() if self._gate and fd == self._gate.fileno() else ():
                self._poller.register(sock, select.EPOLLIN)
                self._streams[sock.detach()] = _Stream(0)
        return bool(ready)

    def _read_from(self, fd: int, stream: _Stream) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(fd, 1 << 16)
        if not data:
            self._show(self._streams.pop(fd), len(stream.held))
            self._poller.unregister(fd)
            os.close(fd)
            return
        if not stream.number:
            stream.number, data = data[0], data[1:]
        stream.held += stream.decode(data)
        whole = max(map(stream.held.rfind, "\n\r")) + 1
        self._show(stream, whole if len(stream.held) < 1 << 16 else len(stream.held))

    def _show(self, stream: _Stream, count: int) -> None:
        text, stream.held = stream.held[:count], stream.held[count:]
        if stream.number == 2:
            self.last_errors = (self.last_errors + text)[-4000:]
        with contextlib.suppress(OSError, ValueError):  # the client's own stream is broken
            if text:
                file = sys.stdout if stream.number == 1 else sys.stderr
                self._context.copy().run(print, text, end="", file=file, flush=True)
