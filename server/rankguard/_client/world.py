"""What the task holds of the world."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from rankguard._client import connection
from rankguard._errors import BatchSkipped
from rankguard._wire import job

P = ParamSpec("P")
T = TypeVar("T")


def connect() -> World:
    """Connect to the ranks of the job that started this program."""
    return World()


class World:
    """Runs functions on every rank. Any thread may call it; the ranks outlive it."""

    __module__ = "rankguard"

    def __init__(self) -> None:
        self._connection = connection.shared()
        self._open: set[connection.Batch] = set()  # running, or failed and not looked at
        self._closed = False

    @property
    def size(self) -> int:
        """The number of ranks."""
        return job.size()

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call `function` once on every rank, and return the results in rank order."""
        return self.submit(function, *args, **kwargs).result()

    def submit(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[list[T]]:
        """Queue such a call, with the arguments as they are now. Waits while the queue is full."""
        if self._closed:
            raise RuntimeError("this connection is closed; call rankguard.connect() again")
        if not callable(function):
            raise TypeError(f"a batch needs a function, not {type(function).__name__}")
        return self._connection.submit((function, args, kwargs), self._open)

    def close(self) -> None:
        """Wait for this connection's batches, and raise a failure that nobody has looked at."""
        self._closed = True
        for batch in sorted(self._open.copy(), key=lambda batch: batch.number):
            error = batch.wait()  # a callback or another thread may yet look
            if error and batch in self._open and not isinstance(error, BatchSkipped):
                batch.result()

    def __enter__(self) -> World:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._closed = True
