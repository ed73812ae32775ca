"""`world.executor()`: each call is an order of one item."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from rankguard._client import mapping, pool
from rankguard._client.connection import Connection
from rankguard._client.futures import Watched
from rankguard._errors import BatchError
from rankguard._wire import lines, pickler

_URGENT = (BatchError, KeyboardInterrupt)  # no other call is waited for on their way out
_unfinished: set[Future[Any]] = set()


class _Call(pool.Order):
    def __init__(self, call: bytes, connection: Connection, future: Watched) -> None:
        super().__init__(call)
        self._connection, self._future = connection, future

    def begin(self, *_: object) -> bool:
        return self._future.set_running_or_notify_cancel()

    def deliver(self, first: int, results: list[Any], rank: int, host: str) -> None:
        try:
            (value,) = lines.thaw(results[0])
        except BaseException:
            self.fail(mapping.unreadable(rank, host), is_its_own=True)
        else:
            self._future.succeed(value)

    def fail(self, error: BaseException, is_its_own: bool) -> None:
        future = self._future
        if is_its_own and isinstance(error, BatchError):
            future.number = self._connection.report(error)
        elif isinstance(error, BatchError):  # an interrupt
            future.owner.discard(future)
        if future.running() or self.begin():
            future.set_exception(error)


class _Looking(concurrent.futures.Executor):
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        (future := self._executor.submit(fn, *args, **kwargs)).add_done_callback(bool)
        return future


class Executor(concurrent.futures.Executor):
    def __init__(self, connect: Callable[[], Connection], owner: set[Watched]) -> None:
        self._connect, self._owner = connect, owner
        self._max_workers = connect().size  # Dask sends this many at once
        self._futures: set[Watched] = set()
        self._is_shut_down, self._looking = False, _Looking(self)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        connection, call = self._connect(), pickler.dumps(partial(fn, *args, **kwargs), None)
        future = Watched(connection, self._owner)
        Future.add_done_callback(future, self._forget)  # which is no look at its failure
        try:
            for holder in (self._owner, self._futures, _unfinished):
                holder.add(future)
            pool.of(connection).add(_Call(call, connection, future), 0, [()])
        except BaseException:
            future.cancel()
            raise
        return future

    def map(self, fn: Callable[..., Any], *iterables: Any, **options: Any) -> Iterator[Any]:
        """Nobody could look at the failures behind the first, so they count as looked at."""
        return self._looking.map(fn, *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        for future in list(self._futures) if cancel_futures else ():
            future.cancel()
        for future in list(self._futures) if wait else ():
            with contextlib.suppress(concurrent.futures.CancelledError):
                future.wait()

    def __exit__(self, kind: object, error: object, _: object) -> None:
        self.shutdown(wait=not isinstance(error, _URGENT))

    def _forget(self, future: Any) -> None:
        self._futures.discard(future)
        _unfinished.discard(future)
        if future.cancelled():
            self._owner.discard(future)


def _finish() -> None:
    """As with Python's own executors. Unlike batches, calls need this process to hand them out."""
    if not isinstance(getattr(sys, "last_value", None), _URGENT):
        concurrent.futures.wait(list(_unfinished))


atexit.register(_finish)
os.register_at_fork(after_in_child=_unfinished.clear)
