"""The futures of batches, and of an executor's calls."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from rankguard._errors import BatchError

if TYPE_CHECKING:
    from typing import Protocol

    class Source(Protocol):
        threads: list[threading.Thread]

        def tell(self, *message: object) -> None: ...

        def heed_ctrl_c(self) -> None: ...


def uncaught() -> BaseException | None:
    """For exit handlers: the exception that is ending the program. At a prompt, none ever does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


class Condition(threading.Condition):
    """Python's own enters in Python code, where a Ctrl-C would leave the lock held for good."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        finally:
            if not self._is_owned():  # type: ignore[attr-defined]  # it came just after the release
                self.acquire()


class Watched(Future[Any]):
    """A future that tells the supervisor when its failure has been looked at."""

    def __init__(self, connection: Source, owner: set[Watched]) -> None:
        super().__init__()
        self._condition.__class__ = Condition
        self.number = 0
        self.owner = owner  # holds it until it has succeeded or been looked at
        self._connection = connection
        self._failure: BaseException | None = None
        self._has_callback = False

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None and not error:
            raise error  # the base class takes an exception that is false for a success
        return super().result()

    def wait(self, timeout: float | None = None) -> BaseException | None:
        """Its exception, which does not count as looked at."""
        if threading.current_thread() in self._connection.threads and not self.done():
            raise RuntimeError("a batch's callback cannot wait for another batch")
        try:
            return super().exception(timeout)
        except KeyboardInterrupt:
            self._connection.heed_ctrl_c()
            raise

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait(timeout)
        self._look()
        return error

    def set_exception(self, exception: BaseException | None) -> None:
        self._failure = exception
        # A callback counts as a look. It runs only after the waiting threads have woken, and by
        # then one of them may have closed the world or ended the task.
        if self._has_callback:
            self._look()
        super().set_exception(exception)

    def _look(self) -> None:
        if self._failure is not None and self in self.owner:
            self.looked_at(self._failure)
            self.owner.discard(self)  # only now, since closing the world waits for those in it

    def looked_at(self, error: BaseException) -> None:
        if isinstance(error, BatchError):
            self._connection.tell("seen", self.number)

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        def call(_: object) -> None:
            try:
                fn(self)
            except (SystemExit, KeyboardInterrupt) as error:
                if threading.current_thread() not in self._connection.threads:
                    raise
                # The base class logs this. The original would end the thread that we all wait on.
                raise RuntimeError("a batch's callback cannot end the task") from error

        self._has_callback = True
        self._look()
        super().add_done_callback(call)

    def succeed(self, result: Any) -> None:
        self.owner.discard(self)
        self.set_result(result)


class Batch(Watched):
    def __init__(
        self, connection: Source, owner: set[Watched], weight: int, ranks: Sequence[int]
    ) -> None:
        super().__init__(connection, owner)
        self.set_running_or_notify_cancel()  # a queued batch cannot be taken back
        self.weight, self.ranks = weight, ranks
        self.known_failure = 0  # it is skipped if a later one than this has raised
