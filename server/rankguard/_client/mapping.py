"""`world.map`: reads its input a window ahead of the results that have been taken."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from rankguard._client import pool
from rankguard._client.connection import Connection
from rankguard._errors import BatchError
from rankguard._wire import lines, pickler

MAX_CHUNKS_AHEAD, MAX_BYTES_AHEAD = 4096, 64 << 20  # two chunks for each rank are always let in
_BAR_WIDTH, _REDRAW_AFTER = 30, 0.1


def start(
    connection: Connection,
    function: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    chunksize: int,
    progress: bool,
) -> Iterator[Any]:
    sizes = [len(each) for each in iterables if isinstance(each, Sized)]
    bar = _Bar(min(sizes) if len(sizes) == len(iterables) else None) if progress else None
    results = _Map(connection, function, zip(*iterables, strict=False), chunksize, bar).results()
    next(results)
    return results


class _Map(pool.Order):
    def __init__(
        self,
        connection: Connection,
        function: Callable[..., Any],
        items: Iterator[tuple[Any, ...]],
        chunksize: int,
        bar: _Bar | None,
    ) -> None:
        super().__init__(pickler.dumps(function, None), chunksize)
        self._connection, self._bar = connection, bar
        self._items: Iterator[tuple[Any, ...]] | None = items
        self._read = self._taken = self._done = self._heaviest = 0
        self._ready: dict[int, tuple[list[Any], int, str]] = {}
        self._error: BaseException | None = None
        self._bad_input: Exception | None = None  # raised in its turn
        self._is_wanted, self._is_own_error, self._news = True, False, threading.Event()

    def begin(self) -> bool:
        return self._is_wanted and not self._error

    def deliver(self, first: int, results: list[Any], rank: int, host: str) -> None:
        self._weigh(results)
        self._ready[first] = results, rank, host
        self._done += len(results)
        self._news.set()

    def fail(self, error: BaseException, is_its_own: bool) -> None:
        if not self._error:
            self._is_own_error, self._error = is_its_own, error
        self._news.set()

    def results(self) -> Generator[Any, None, None]:
        """It yields once more at first, when the ranks have their first items."""
        try:
            self._read_ahead()
            yield None
            while self._items or self._taken < self._read:
                self._news.clear()
                self._read_ahead()
                if self._bar:
                    self._bar.draw(self._done)
                if self._taken in self._ready:
                    yield from self._unpack(*self._ready.pop(self._taken))
                elif self._error:
                    raise self._reported(self._error)
                elif self._taken < self._read:
                    self._wait()
            if self._bad_input:
                raise self._bad_input
        finally:
            self._is_wanted = False
            if self._bar:
                self._bar.draw(self._done, is_last=True)

    def _read_ahead(self) -> None:
        """The window grows as results show how large they are."""
        size, fewest = self.chunksize, 2 * self._connection.size
        while self._items and not self._error:
            fitting = MAX_BYTES_AHEAD // (size * self._heaviest or 1)
            window = max(fewest, min(fewest + self._done // size, MAX_CHUNKS_AHEAD, fitting))
            if (room := window - (self._read - self._taken) // size) <= window // 16:
                return
            items: list[Any] = []
            wanted = size * min(room, 4 * self.chunks_at_once)
            try:
                items.extend(map(lines.freeze, islice(self._items, wanted)))
            except Exception as error:
                self._bad_input = error
            if len(items) < wanted:
                self._items = None
            if items:
                self._weigh(items)
                pool.of(self._connection).add(self, self._read, items)
                self._read += len(items)

    def _weigh(self, values: list[Any]) -> None:
        self._heaviest = max(self._heaviest, *map(len, values))

    def _unpack(self, results: list[Any], rank: int, host: str) -> Iterator[Any]:
        self._taken += len(results)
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
            self._news.wait()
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
