"""Waiting for a call that may never return, where there is no loop for background.py to use."""

import _thread
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Call(Generic[T]):
    """It begins at once, on a thread of its own. Nothing waits for that thread at exit."""

    def __init__(self, chore: Callable[[], T]) -> None:
        self._value: T
        self._error: Exception | None = None
        self._running = _thread.allocate_lock()
        self._running.acquire()
        try:
            _thread.start_new_thread(self._run, (chore,))
        except RuntimeError:  # the job has used up `ulimit -u`; to wait is better than to fail
            self._run(chore)

    def has_returned(self, timeout: float) -> bool:
        if done := self._running.acquire(timeout=timeout):
            self._running.release()
        return done

    def result(self, timeout: float) -> T:
        """Raises what the call raised, or TimeoutError."""
        if not self.has_returned(timeout):
            raise TimeoutError("the file system does not answer")
        if self._error:
            raise self._error
        return self._value

    def _run(self, chore: Callable[[], T]) -> None:
        try:
            self._value = chore()
        except Exception as error:
            self._error = error
        finally:
            self._running.release()
