"""Blocking writes, kept off the loop: a full pipe or a dead file server must not stop it."""

import _thread
import contextlib
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.system.loop import Loop

T = TypeVar("T")


class Background:
    """Runs chores in order, on a thread that exists only while there are some."""

    def __init__(self, loop: Loop) -> None:
        self.on_idle: Callable[[], object] = lambda: None
        self._awaiting: list[Callable[[], object]] = []
        self._loop = loop
        self._chores: deque[Callable[[], object]] = deque()
        self._running = False

    @property
    def backlog(self) -> int:
        return len(self._chores)

    def do(self, chore: Callable[[], object]) -> None:
        self._chores.append(chore)
        self._start()

    def when_idle(self, callback: Callable[[], object]) -> None:
        """Call back once, as soon as no chore is left."""
        if self._running:
            self._awaiting.append(callback)
        else:
            callback()

    async def finish(self, timeout: float) -> bool:
        return await self._loop.until(lambda: not self._running, timeout)

    def _start(self) -> None:
        if self._chores and not self._running:
            self._running = True
            try:
                _thread.start_new_thread(self._run, ())
            except RuntimeError:  # the job has used up `ulimit -u`; to wait is better than to fail
                self._run()

    def _run(self) -> None:
        try:
            while self._chores:
                with self._loop.only_watching():
                    self._chores.popleft()()
        finally:
            self._loop.from_thread(self._thread_finished)

    def _thread_finished(self) -> None:
        self._running = False
        self._start()
        self.on_idle()
        while self._awaiting and not self._running:
            self._awaiting.pop(0)()


async def call(
    loop: Loop,
    chore: Callable[[], T],
    timeout: float,
    gives_up: Callable[[], object] = bool,
    last_wait: float = 0,
) -> T:
    """One chore, off the loop. Raises what it raises, or Unanswered if we do not wait for it."""

    def run() -> None:
        try:
            results.append(chore())
        except Exception as error:
            errors.append(error)

    results, errors = list[T](), list[Exception]()
    Background(loop).do(run)
    await loop.until(lambda: results or errors or gives_up(), timeout)
    if last_wait:
        await loop.until(lambda: results or errors, last_wait)
    if not results:
        raise errors[0] if errors else Unanswered("the file system does not answer")
    return results[0]


async def attempt(loop: Loop, chore: Callable[[], T], timeout: float) -> T | None:
    """The same for one that we can do without. None if it has raised OSError, or is late."""
    with contextlib.suppress(OSError):
        return await call(loop, chore, timeout)
    return None


class Unanswered(TimeoutError):
    pass
