"""The socket between a process that has called `start` and the rankguard that it started.

That rankguard sends a heartbeat on it, with its --peer-timeout. So every wait here ends when the
job answers, exits or freezes.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import socket
import time
from typing import Any

_DEFAULT_PEER_TIMEOUT, _TIME_TO_LOAD = 120.0, 5.0
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
_SLICE = 0.5  # no more than this counts at a time, in case we were paused together


class OwnerLine:
    def __init__(self, sock: socket.socket) -> None:
        self.patience = _peer_timeout() + _TIME_TO_LOAD  # until the first heartbeat
        self._socket, self._buffer = sock, b""
        sock.settimeout(None)

    def ask(self, *question: object) -> Any:
        """None if the job has exited. Raises TimeoutError if it is frozen."""
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(question).encode() + b"\n", socket.MSG_NOSIGNAL)
        return self._receive()

    def await_exit(self) -> None:
        """Raises TimeoutError if the job is frozen."""
        while self._receive() is not None:
            pass

    def hang_up(self) -> None:
        """The job kills its ranks when it sees this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def _receive(self) -> Any:
        while True:
            while b"\n" not in self._buffer:
                if not (data := self._read()):
                    return None
                self._buffer += data
            line, _, self._buffer = self._buffer.partition(b"\n")
            match json.loads(line):
                case ["heartbeat", seconds]:
                    self.patience = seconds
                case answer:
                    return answer

    def _read(self) -> bytes:
        poller, silence = select.poll(), 0.0
        poller.register(self._socket, select.POLLIN)
        while silence < self.patience:
            began = time.monotonic()
            if poller.poll(_SLICE * 1000):
                with contextlib.suppress(OSError):
                    return self._socket.recv(1 << 16)
                return b""
            silence += min(time.monotonic() - began, _SLICE)
        raise TimeoutError(f"the world's rankguard has not answered for {self.patience:g} s")


def _peer_timeout() -> float:
    given = os.environ.get("RANKGUARD_PEER_TIMEOUT", "")
    if match := re.fullmatch(r"(\d+\.?\d*)([smh]?)", given):
        return float(match[1]) * _UNITS[match[2]] or _DEFAULT_PEER_TIMEOUT
    return _DEFAULT_PEER_TIMEOUT
