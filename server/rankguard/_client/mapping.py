"""`world.map`: reads its input a window ahead of the results that have been taken."""

from __future__ import annotations

import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any

from rankguard._client import pool
from rankguard._client.connection import Connection
from rankguard._errors import BatchError
from rankguard._wire import lines, pickler

MAX_CHUNKS_AHEAD, MAX_BYTES_AHEAD = 4096, 64 << 20  # two chunks for each rank are always let in
_LONGEST_READ = 0.005  # before ranks get the items, and the caller what is ready
_BAR_WIDTH, _REDRAW_AFTER = 30, 0.1


def start(
    connection: Connection,
    function: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    chunksize: int,
    progress: bool,
) -> Generator[Any, None, None]:
    sizes = [len(each) for each in iterables if isinstance(each, Sized)]
    total = min(sizes) if len(sizes) == len(iterables) else None
    mapped = _Map(connection, function, zip(*iterables, strict=False), chunksize, total)
    results = mapped.results(_Bar(total) if progress else None)
    next(results)
    return results


class _Map(pool.Order):
    def __init__(
        self,
        connection: Connection,
        function: Callable[..., Any],
        items: Iterator[tuple[Any, ...]],
        chunksize: int,
        total: int | None,
    ) -> None:
        super().__init__(pickler.dumps(function, None), chunksize)
        self._connection = connection
        self._items: Iterator[tuple[Any, ...]] | None = items
        # What has a length is there already. Other input is read more boldly as results come.
        self._boldness = 0 if total is None else MAX_CHUNKS_AHEAD
        self._read = self._taken = self._done = self._heaviest = 0
        self._bytes_come = self._bytes_taken = 0
        self._ready: dict[int, tuple[list[Any], int, str]] = {}
        self._parked: dict[int, list[Any]] = {}  # while too many bytes of results wait
        self._error: BaseException | None = None
        self._bad_input: Exception | None = None  # raised in its turn
        self._is_wanted, self._is_own_error = True, False
        self._news = queue.SimpleQueue[None]()  # unlike an Event, no Ctrl-C leaves it locked

    def begin(self, first: int, items: list[Any]) -> bool:
        if is_parked := self._is_full and first > self._taken:
            self._parked[first] = items
            self._news.put(None)
        return self._is_wanted and not self._error and not is_parked

    def deliver(self, first: int, results: list[Any], rank: int, host: str) -> None:
        self._weigh(results)
        self._bytes_come += sum(map(len, results))
        self._ready[first] = results, rank, host
        self._done += len(results)
        self._news.put(None)

    def fail(self, where: BatchError, pickled: bytes) -> None:
        self._is_own_error |= not self._error
        self.abort(where)

    def abort(self, error: BaseException) -> None:
        self._error = self._error or error
        self._news.put(None)

    def results(self, bar: _Bar | None) -> Generator[Any, None, None]:
        """It yields once more at first, when the ranks have their first items."""
        try:
            while self._read_ahead() and self._boldness:
                pass
            yield None
            while self._items or self._taken < self._read:
                while not self._news.empty():
                    self._news.get()
                self._resume()
                has_read = self._read_ahead()
                if bar:
                    bar.draw(self._done)
                if self._taken in self._ready:
                    yield from self._unpack(*self._ready.pop(self._taken))
                elif self._error:
                    raise self._reported(self._error)
                elif self._taken < self._read and not has_read:
                    self._wait()
            if self._bad_input:
                raise self._bad_input
        finally:
            self._is_wanted = False
            if bar:
                bar.draw(self._done, is_last=True)

    @property
    def _is_full(self) -> bool:
        return self._bytes_come - self._bytes_taken > MAX_BYTES_AHEAD

    def _resume(self) -> None:
        for first in sorted(self._parked):
            if first == self._taken or not self._is_full:
                pool.of(self._connection).add(self, first, self._parked.pop(first))

    def _read_ahead(self) -> bool:
        """False if there is no room in the window, or nothing more to read."""
        size, fewest = self.chunksize, 2 * self._connection.size
        bold = self._boldness + fewest + self._done // size
        fitting = MAX_BYTES_AHEAD // (size * self._heaviest or 1)
        window = max(fewest, min(bold, fitting, MAX_CHUNKS_AHEAD))
        room = window - (self._read - self._taken) // size
        if not self._items or self._error or room <= window // 16:
            return False
        items: list[Any] = []
        wanted = size * (room if self._heaviest else 1)
        until = time.monotonic() + _LONGEST_READ
        try:
            for item in map(lines.freeze, self._items):
                items.append(item)
                if not len(items) % size and (len(items) == wanted or time.monotonic() > until):
                    break
            else:
                self._items = None
        except Exception as error:
            self._items, self._bad_input = None, error
        if items:
            self._weigh(items)
            pool.of(self._connection).add(self, self._read, items)
            self._read += len(items)
        return True

    def _weigh(self, values: list[Any]) -> None:
        self._heaviest = max(self._heaviest, *map(len, values))

    def _unpack(self, results: list[Any], rank: int, host: str) -> Iterator[Any]:
        self._taken += len(results)
        self._bytes_taken += sum(map(len, results))
        for result in results:
            try:
                (value,) = lines.thaw(result)
            except Exception:
                self._is_own_error = True
                raise self._reported(unreadable(rank, host)) from None
            yield value

    def _wait(self) -> None:
        if threading.current_thread() in self._connection.threads:
            raise RuntimeError("a batch's callback cannot wait for a map")
        try:
            self._news.get()
        except KeyboardInterrupt:
            self._is_wanted = False
            self._connection.heed_ctrl_c()
            raise

    def _reported(self, error: BaseException) -> BaseException:
        """Only now, so that one which the caller never comes to does not fail the job."""
        if self._is_own_error and isinstance(error, BatchError):
            self._connection.tell("seen", self._connection.report(error))
        return error


def unreadable(rank: int, host: str) -> BatchError:
    words = f"Its result cannot be rebuilt in the task:\n{traceback.format_exc()[-30_000:]}"
    return BatchError(rank, host, words)


class _Bar:
    def __init__(self, total: int | None) -> None:
        self._total, self._began, self._drawn_at = total, time.monotonic(), 0.0

    def draw(self, done: int, is_last: bool = False) -> None:
        if (now := time.monotonic()) < self._drawn_at + _REDRAW_AFTER and not is_last:
            return
        self._drawn_at, words = now, f"{done} done"
        if self._total:
            words = (
                f"[{'#' * (_BAR_WIDTH * done // self._total):{_BAR_WIDTH}}] {done}/{self._total}"
            )
        print(
            f"\r{words}, {now - self._began:.0f} s", end="\n" * is_last, file=sys.stderr, flush=True
        )
