"""`world.executor()`: each call is an order of one item."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from rankguard import _errors
from rankguard._client import mapping, pool
from rankguard._client.connection import Connection
from rankguard._client.futures import Watched, uncaught
from rankguard._errors import BatchError
from rankguard._wire import lines, pickler, raised
from rankguard._wire.channel import abridged

_URGENT = (BatchError, KeyboardInterrupt)  # no other call is waited for on their way out
_unfinished: set[Future[Any]] = set()
_unseen: dict[_Outcome, BatchError] = {}  # failed calls that the job has not been told of


class WorldLost(_errors.WorldLost, concurrent.futures.BrokenExecutor):
    """Code that was written for other executors catches the second of these."""


class _Outcome(Watched):
    """The job hears of its failure only at the first look or at exit, so a look can come late."""

    _connection: Connection

    def fail(self, error: BaseException, where: BatchError) -> None:
        _unseen[self] = where
        self.set_exception(error)

    def report(self) -> int | None:
        """Returns the number under which the job now knows the failure."""
        if not (where := _unseen.pop(self, None)):
            return None
        number = self._connection.report(where)
        vars(self._failure)["_rankguard_batch"] = vars(where)["_rankguard_batch"]
        return number

    def looked_at(self, error: BaseException) -> None:
        if number := self.report():
            self._connection.tell("seen", number)


class _Call(pool.Order):
    def __init__(self, call: bytes, future: _Outcome) -> None:
        super().__init__(call)
        self._future = future

    def begin(self, *_: object) -> bool:
        return self._future.set_running_or_notify_cancel()

    def deliver(self, first: int, results: list[Any], rank: int, host: str) -> None:
        try:
            (value,) = lines.thaw(results[0])
        except BaseException as error:
            self._raise(error, mapping.unreadable(rank, host))
        else:
            self._future.succeed(value)

    def fail(self, where: BatchError, pickled: bytes) -> None:
        self._raise(raised.unpack(pickled), where)

    def abort(self, error: BaseException) -> None:
        future = self._future
        if isinstance(error, BatchError):  # an interrupt
            future.owner.discard(future)
        if future.running() or self.begin():
            future.set_exception(_as_executors(error))

    def _raise(self, error: BaseException | None, where: BatchError) -> None:
        if error is not None:
            object.__setattr__(error, "__cause__", where)  # its class may be a frozen dataclass
        self._future.fail(where if error is None else error, where)


def _as_executors(error: BaseException) -> BaseException:
    return WorldLost(*error.args) if isinstance(error, _errors.WorldLost) else error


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
        future = _Outcome(connection := self._connect(), self._owner)
        try:
            call = pickler.dumps(partial(fn, *args, **kwargs), None)
        except Exception as error:
            text = abridged(f"The call cannot be pickled:\n{traceback.format_exc()}")
            self._owner.add(future)
            future.fail(error, BatchError(0, os.uname().nodename, text))
            return future
        Future.add_done_callback(future, self._forget)  # which is no look at its failure
        try:
            for holder in (self._owner, self._futures, _unfinished):
                holder.add(future)
            pool.of(connection).add(_Call(call, future), 0, [()])
        except BaseException as error:
            future.cancel()
            if isinstance(error, _errors.WorldLost):
                raise _as_executors(error) from None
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
    if not (isinstance(error := uncaught(), _URGENT) or hasattr(error, "_rankguard_batch")):
        concurrent.futures.wait(list(_unfinished))
        for future in list(_unseen):
            future.report()


atexit.register(_finish)
os.register_at_fork(after_in_child=_unfinished.clear)
os.register_at_fork(after_in_child=_unseen.clear)
