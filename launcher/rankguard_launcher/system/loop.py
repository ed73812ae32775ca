"""The one place where a process waits: for descriptors, signals, child exits and timers.

Work that takes several waits in turn is a coroutine on this loop, so nothing is deaf meanwhile.
asyncio would do, but takes longer to load than all of a supervisor.
"""

import contextlib
import heapq
import itertools
import math
import os
import select
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, NoReturn

Callback = Callable[[], object]
Task = Coroutine[Any, None, object]

# The clock counts no more of a turn than was asked for, plus this slack. So time spent stopped,
# frozen or starved counts towards nothing, to within the longest sleep.
_LONGEST_SLEEP = 0.5
_SLACK = 0.25


def describe(error: Exception) -> str:
    import traceback

    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"at {os.path.basename(where.filename)}:{where.lineno}: {error!r}"


class Timer:
    def __init__(self, callback: Callback | None = None) -> None:
        self.callback = callback

    def cancel(self) -> None:
        self.callback = None


class Alarm:
    """Calls back by a deadline that keeps changing. One that has moved later rings early."""

    def __init__(self, loop: "Loop", callback: Callback) -> None:
        self._loop, self._callback = loop, callback
        self._timer, self._at = Timer(), math.inf

    def set(self, deadline: float) -> None:
        if deadline < self._at:
            self._timer.cancel()
            self._at = deadline
            self._timer = self._loop.later(deadline - self._loop.now, self._ring)

    def _ring(self) -> None:
        self._at = math.inf
        self._callback()


class _Wait:
    def __init__(self, done: Callback, deadline: float) -> None:
        self.done, self.deadline = done, deadline

    def __await__(self) -> Generator["_Wait", None, bool]:
        if not self.done():
            yield self
        return bool(self.done())


class Loop:
    def __init__(self) -> None:
        self.now = 0.0
        self.paused = False
        self.on_trouble: Callable[[str], object] = lambda _: None
        self._has_had_trouble = False
        self._real = time.monotonic()
        self._poller = select.epoll()
        self._watched: dict[int, tuple[Callback | None, Callback | None]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._soon: list[Callback] = []
        self._tasks: dict[Task, _Wait] = {}
        self._posted: deque[Callback] = deque()
        self._rung, self._bell = os.pipe()
        self.watch(self._rung, self._take_posted)

    def watch(self, fd: int, read: Callback | None, write: Callback | None = None) -> None:
        mask = (select.EPOLLIN if read else 0) | (select.EPOLLOUT if write else 0)
        if not mask:
            self.forget(fd)
            return
        (self._poller.modify if fd in self._watched else self._poller.register)(fd, mask)
        self._watched[fd] = read, write

    def forget(self, fd: int) -> None:
        if self._watched.pop(fd, None):
            self._poller.unregister(fd)

    def later(self, delay: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        if delay < math.inf:
            heapq.heappush(self._timers, (self.now + delay, next(self._order), timer))
        return timer

    def soon(self, callback: Callback) -> None:
        """Call back at the end of this turn, once everything that is ready has been read."""
        self._soon.append(callback)

    def from_thread(self, callback: Callback) -> None:
        """The one method that another thread may call."""
        self._posted.append(callback)
        os.write(self._bell, b"!")

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Count the time of a wait that is made outside the loop."""
        try:
            yield
        finally:
            before, self._real = self._real, time.monotonic()
            self.now += self._real - before

    @contextlib.contextmanager
    def only_watching(self) -> Iterator[None]:
        """An error in code that only observes the job costs one warning. Any thread may use it."""
        try:
            yield
        except Exception as error:
            if not self._has_had_trouble:
                self._has_had_trouble = True
                warning = (
                    f"rankguard had an error of its own while it watched the job, {describe(error)}"
                )
                self.from_thread(lambda: self.on_trouble(f"{warning}. The job goes on."))

    def until(self, done: Callback, timeout: float = math.inf) -> _Wait:
        """To be awaited. It gives False if the time ran out."""
        return _Wait(done, self.now + timeout)

    def sleep(self, seconds: float) -> _Wait:
        return self.until(lambda: False, seconds)

    def start(self, task: Task) -> None:
        with contextlib.suppress(StopIteration):
            self._tasks[task] = task.send(None)

    def resume(self, wait: _Wait) -> None:
        """Let the task that waits for this go on now, and not at the end of the turn."""
        for task in [task for task, its in self._tasks.items() if its is wait]:
            del self._tasks[task]
            self.start(task)

    def cancel(self, task: Task) -> None:
        if self._tasks.pop(task, None):
            task.close()

    def run(self) -> NoReturn:
        while True:
            for task, wait in list(self._tasks.items()):
                if wait.done() or wait.deadline <= self.now:
                    del self._tasks[task]
                    self.start(task)
                    break
            else:
                self._turn(min((wait.deadline for wait in self._tasks.values()), default=math.inf))

    def _take_posted(self) -> None:
        for _ in os.read(self._rung, 4096):
            self._posted.popleft()()

    def _turn(self, deadline: float) -> None:
        while self._timers and not self._timers[0][2].callback:
            heapq.heappop(self._timers)
        due = min(deadline, self._timers[0][0]) if self._timers else deadline
        sleep = _LONGEST_SLEEP if self.paused else min(max(due - self.now, 0), _LONGEST_SLEEP)
        sleep = 0 if self._soon else sleep
        ready = self._poller.poll(sleep, max(1, len(self._watched)))
        before, self._real = self._real, time.monotonic()
        if not self.paused:
            self.now += min(self._real - before, sleep + _SLACK)
        for fd, mask in ready:
            for side, events in enumerate((~select.EPOLLOUT, ~select.EPOLLIN)):
                if mask & events and (callback := self._watched.get(fd, (None, None))[side]):
                    callback()
        while self._timers and self._timers[0][0] <= self.now:
            if callback := heapq.heappop(self._timers)[2].callback:
                callback()
        soon, self._soon = self._soon, []
        for callback in soon:
            callback()
