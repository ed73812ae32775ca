"""A rank's part in `map` and the executor: one batch, in which it works for the client's pool.

The pool sends several quick items at once. If one of them turns out slow, a thread gives back the
chunks behind it.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import socket
import threading
import time

from rankguard._servers import open_files
from rankguard._servers import rank as server
from rankguard._wire import lines, net, script
from rankguard._wire.board import WORK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_DIAL_TIMEOUT = 60
_TOO_LONG = 0.01


def work(address: Any, key: bytes, number: int, peer_timeout: float) -> None:
    """Until the pool hangs up, which it may have done already."""
    with contextlib.suppress(ConnectionError), net.dial(address, key, _DIAL_TIMEOUT) as sock:
        assert server.current
        net.mind_silence(sock, peer_timeout)  # a client that is cut off must not keep the rank
        lines.send(sock, (number, server.current.number, socket.gethostname()))
        _Shift(server.current, sock).work()


class _Shift:
    def __init__(self, rank: server.Rank, sock: socket.socket) -> None:
        self._rank, self._socket, self._pid = rank, sock, os.getpid()
        self._pickled, self._function, self._call = b"", None, script.Call()
        self._lock = threading.Lock()
        self._chunks: Iterator[list[Any]] | None = None  # those of a group that have not begun
        self._news = queue.SimpleQueue[bool]()  # a group has begun, or the shift is over
        self._watcher = threading.Thread(target=self._watch, name="rankguard", daemon=True)

    def work(self) -> None:
        try:
            while True:
                function, items, size = lines.receive(self._socket)
                if function:
                    open_files.hold()
                    self._pickled, self._function, self._call = function, None, script.Call()
                began = time.perf_counter()
                results, failure = self._run(items, size)
                server.flush()
                with self._lock:
                    self._chunks = None
                    lines.send(self._socket, (results, failure, time.perf_counter() - began))
                self._rank.advance(WORK)
        finally:
            self._chunks, self._function, self._call = None, None, script.Call()
            self._news.put(False)

    def _run(self, items: list[Any], size: int) -> tuple[list[Any], tuple[str, bytes] | None]:
        results: list[Any] = []
        chunks = iter([items[at : at + size] for at in range(0, len(items), size)])
        if len(items) > size:
            self._chunks = chunks
            self._news.put(True)
            if not self._watcher.ident:
                self._watcher.start()
        preface = server.CANNOT_REBUILD
        try:
            if (function := self._function) is None:
                function = self._function = self._call.load(pickle.loads, self._pickled)
            for chunk in chunks:
                for item in chunk:
                    preface = server.CANNOT_REBUILD
                    if type(item) is bytes:
                        item = self._call.load_item(lines.thaw, item)
                    preface = ""
                    value, preface = function(*item), server.CANNOT_PICKLE
                    if os.getpid() != self._pid:
                        raise SystemExit
                    results.append(lines.freeze((value,)))
                    if size > 1:
                        self._rank.advance(WORK)
        except BaseException as error:
            if self._rank.was_interrupted or os.getpid() != self._pid:
                raise
            from rankguard._wire import raised

            return results, (server.describe(error, preface), raised.pack(error))
        return results, None

    def _watch(self) -> None:
        while self._news.get():
            if not self._news.empty():
                continue
            chunks = self._chunks
            time.sleep(_TOO_LONG)
            with self._lock, contextlib.suppress(OSError):
                if chunks and chunks is self._chunks and (left := sum(map(len, list(chunks)))):
                    lines.send(self._socket, left)
