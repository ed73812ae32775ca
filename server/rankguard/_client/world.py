"""What the task, or a client that has attached, holds of the world."""

from __future__ import annotations

import atexit
import contextlib
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from types import ModuleType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from rankguard._client import connection
from rankguard._client.futures import Watched, uncaught
from rankguard._errors import BatchError, BatchSkipped, WorldLost

if TYPE_CHECKING:
    from rankguard._client.held import Attached

P = ParamSpec("P")
T = TypeVar("T")
_held_worlds: set[World] = set()  # those that are still open


def connect(job: str | int | None = None) -> World:
    """Connect to the ranks of the job that started this program, or of one that has --hold."""
    if job is None:
        return World()
    from rankguard._client.held import Attached

    return World(Attached(str(job)))


def start(ranks: int | None = None, *, launcher: Sequence[str] | None = None) -> World:
    """Start a world on this machine, or with a launcher. It ends with its block or this process."""
    from rankguard._client.held import Owned

    if (ranks is None) == (not launcher) or isinstance(launcher, str):
        raise TypeError('give either a number of ranks, or a list such as launcher=["srun", "-n8"]')
    return World(Owned(list(launcher or ["-n", str(operator.index(ranks or 0))])))


class _Verbs:
    _ranks: list[int] | None = None
    _world: World

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._ranks) if self._ranks else self._world._connection.size

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call `function` once on every rank, and return the results in rank order."""
        return self.submit(function, *args, **kwargs).result()

    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[list[T]]:
        """Queue such a call, with the arguments as they are now. Waits while the queue is full."""
        world = self._world
        return world._checked(function).submit((function, args, kwargs), world._open, self._ranks)

    def scatter(
        self, function: Callable[..., T], items: Iterable[Any], /, *args: Any, **kwargs: Any
    ) -> list[T]:
        """Call `function(item, *args, **kwargs)` on every rank, each with its own item."""
        from itertools import islice

        world, size = self._world, self.size
        shares = list(islice(items, size + 1))
        if len(shares) != size:
            count = "more" if len(shares) > size else len(shares)
            raise ValueError(f"scatter needs one item for each of {size} ranks, and has {count}")
        call = function, args, kwargs
        batch = world._checked(function).submit(call, world._open, self._ranks, shares)
        results: list[T] = batch.result()
        return results


class _View(_Verbs):
    """Some of a world's ranks, in the order in which they were named."""

    def __init__(self, world: World, ranks: list[int]) -> None:
        self._world, self._ranks = world, ranks


class World(_Verbs):
    """Runs functions on every rank. Any thread may call it."""

    __module__ = "rankguard"

    def __init__(self, _held: Attached | None = None) -> None:
        self._world, self._held = self, _held
        self._connection = _held.connect() if _held else connection.of_task()
        self._open: set[Watched] = set()  # running, or failed and not looked at
        self._closed = False
        self._unread: ModuleType | None = None  # loaded by the first map
        if _held:
            _held_worlds.add(self)

    def on(self, ranks: int | Iterable[int]) -> _View:
        """A view with `run`, `submit` and `scatter` for these ranks only."""
        chosen = list(map(operator.index, ranks if isinstance(ranks, Iterable) else [ranks]))
        if not chosen or len(set(chosen) & set(range(self.size))) < len(chosen):
            raise ValueError(f"expected different ranks from 0 to {self.size - 1}, not {chosen}")
        return _View(self, chosen)

    def map(
        self,
        function: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        chunksize: int = 1,
        progress: bool = False,
    ) -> Iterator[T]:
        """As Python's own, with each chunk of items going to whichever rank is free."""
        from rankguard._client import mapping, unread

        if not iterables:
            raise TypeError("map needs at least one iterable")
        if operator.index(chunksize) < 1:
            raise ValueError("chunksize must be at least 1")
        connection, self._unread = self._checked(function), unread
        results = mapping.start(connection, function, iterables, chunksize, progress)
        return unread.Results(results, connection, self)

    def executor(self) -> Executor:
        """Each of its calls goes to whichever rank is free."""
        from rankguard._client.executor import Executor

        return Executor(self._checked, self._open)

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in this process's running batch, and drop those behind it."""
        self._cancel_unread_maps()
        self._connection.interrupt()

    def restart(self) -> None:
        """Replace the ranks with fresh ones, whatever they are doing. Their state is lost."""
        if not self._held:
            raise RuntimeError("only a world from start() or connect(job=...) can be restarted")
        self._cancel_unread_maps()
        self._checked().close("the world has been restarted")
        self._open.clear()
        self._connection = self._held.connect(is_renewed=True)

    def close(self) -> None:
        """Wait for this connection's batches, and raise a failure that nobody has looked at."""
        self._closed = True
        try:
            if self._unread:
                self._unread.finish(self, only_dropped=False)
            for future in sorted(self._open.copy(), key=lambda future: future.number):
                try:
                    error = future.wait()  # another thread may yet look
                except CancelledError:
                    continue
                is_failure = error is not None and not isinstance(error, BatchSkipped)
                if is_failure and future in self._open:
                    future.result()
            if self._held and self._connection.pool:  # so that a map's results can still be read
                with contextlib.suppress(BatchError, BatchSkipped, WorldLost):
                    self._connection.submit((int, (), {}), set()).result()
        finally:
            self._leave()

    def __enter__(self) -> World:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self._leave()

    def _checked(self, function: object = int) -> connection.Connection:
        if self._closed:
            raise RuntimeError("this connection is closed; call rankguard.connect() again")
        if not callable(function):
            raise TypeError(f"a batch needs a function, not {type(function).__name__}")
        if self._unread:
            self._unread.finish(self, only_dropped=True)
        return self._connection

    def _cancel_unread_maps(self) -> None:
        if self._unread:
            self._unread.cancel(self)

    def _leave(self) -> None:
        self._closed = True
        self._cancel_unread_maps()
        _held_worlds.discard(self)
        if self._held:
            is_idle = self._connection.is_idle
            self._connection.close("this connection is closed")
            self._held.end(is_orderly=is_idle)


@atexit.register  # before an executor's handler is, so it runs after
def _leave_all() -> None:
    """As with other pools, a program that ends normally waits for the work that it has sent."""
    with contextlib.ExitStack() as stack:
        for world in list(_held_worlds):
            stack.callback(world.close if uncaught() is None else world._leave)


os.register_at_fork(after_in_child=_held_worlds.clear)
