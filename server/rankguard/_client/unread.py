"""Maps of which nobody has taken a result. As with other pools, all their items run."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator
from typing import Any

from rankguard._client.connection import Connection
from rankguard._client.futures import uncaught
from rankguard._errors import BatchError

_unread: dict[_Source, weakref.ref[Results]] = {}


class _Source:
    def __init__(self, results: Generator[Any, None, None], connection: Connection, world: object):
        self.results, self.connection, self.world = results, connection, world
        self.lock = threading.Lock()  # held while it runs to its end for a reader that may yet come

    def store(self) -> None:
        stored: deque[Any] = deque()
        try:
            stored.extend(self.results)
        except Exception as error:
            self.results = _replay(stored, error)
        else:
            self.results = _replay(stored, None)


def _replay(stored: deque[Any], error: Exception | None) -> Generator[Any, None, None]:
    while stored:
        yield stored.popleft()
    if error is not None:
        raise error


class Results:
    """What `world.map` returns."""

    def __init__(self, results: Generator[Any, None, None], connection: Connection, world: object):
        self._source, self._is_read = _Source(results, connection, world), False
        _unread[self._source] = weakref.ref(self)

    def __iter__(self) -> Results:
        return self

    def __next__(self) -> Any:
        if not self._is_read:
            self._claim()
        return next(self._source.results)

    def close(self) -> None:
        """Start no more items."""
        self._claim()
        self._source.results.close()

    def _claim(self) -> None:
        with self._source.lock:
            self._is_read = True
            _unread.pop(self._source, None)


def finish(world: object, only_dropped: bool) -> None:
    """Run the rest of a world's unread maps. Raises the failure of one that has been dropped."""
    for source, reader in list(_unread.items()):
        is_dropped = reader() is None
        if source.world is not world or (only_dropped and not is_dropped):
            continue
        if threading.current_thread() in source.connection.threads:  # a callback cannot wait
            return
        with source.lock:
            if _unread.pop(source, None) is not None:
                deque(source.results, 0) if is_dropped else source.store()


def cancel(world: object) -> None:
    for source, reader in list(_unread.items()):
        if source.world is world:
            _unread.pop(source, None)
            if reader() is None:
                source.results.close()


@atexit.register
def _finish_all() -> None:
    while _unread and uncaught() is None:
        source, reader = _unread.popitem()
        try:
            deque(source.results, 0)
        except BatchError as error:
            if reader() is None:
                source.connection.report(error)


os.register_at_fork(after_in_child=_unread.clear)
