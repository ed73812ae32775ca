"""The file in which rank 0 leaves its ticket, until all have joined.

Its file system may hang, so every call is made off the loop, and every wait has an end.
"""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.model import codes, text
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import background
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.runtime import Runtime

T = TypeVar("T")
ADVICE = (
    "Set --state-dir to a folder that all hosts share, give --rdzv-endpoint, "
    "or put rankguard in front of the launcher."
)
_LAST_WAIT = 2.0  # for the file system, once the job is over or has had a signal


class Rendezvous:
    def __init__(self, runtime: Runtime, name: str, settings: Settings) -> None:
        self._runtime, self._loop, self._state_dir = runtime, runtime.loop, settings.state_dir
        self._background = Background(runtime.loop)
        self.timeout, self._since = settings.startup_timeout, runtime.loop.now
        self._is_published = False
        if settings.state_dir:
            self.path = os.path.join(settings.state_dir, store.LAUNCHES, name)
        elif os.path.expanduser("~") == "~":  # a user with no home
            self.path = os.path.abspath(f".rankguard-{name}")
        else:
            problem = "the ranks need a state folder to find each other"
            raise Refusal(f"{problem}. {ADVICE}", codes.CANNOT_START)

    async def prepare(self) -> None:
        def make(state_dir: str) -> None:
            if not os.access(store.prepare(state_dir, store.LAUNCHES), os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only")

        try:
            if state_dir := self._state_dir:
                await self._aside(lambda: make(state_dir))
        except OSError as error:
            problem = f"the ranks find each other in {state_dir}, which cannot be written"
            raise Refusal(f"{problem}: {error.strerror}. {ADVICE}", codes.CANNOT_START) from None

    async def fetch(self) -> str:
        """Raises OSError."""
        return await self._aside(lambda: tickets.fetch(self.path))

    def publish(self, ticket: str, on_failure: Callable[[str], object]) -> None:
        def write() -> None:
            try:
                tickets.publish(self.path, ticket)
            except OSError as error:
                why = self._cannot_write(error)
                self._loop.from_thread(lambda: on_failure(why))

        self._is_published = True
        self._background.do(write)

    async def published(self, ticket: str) -> None:
        """For one that has nothing to do until the ticket is there."""
        self._is_published = True
        try:
            await self._aside(lambda: tickets.publish(self.path, ticket))
        except OSError as error:
            raise Refusal(self._cannot_write(error), codes.CANNOT_START) from None

    def withdraw(self) -> None:
        if self._is_published:
            self._is_published = False
            self._background.do(lambda: tickets.withdraw(self.path))

    async def withdrawn(self) -> None:
        self.withdraw()
        await self._background.finish(_LAST_WAIT)

    def _cannot_write(self, error: OSError) -> str:
        return f"cannot write {self.path}, by which ranks find each other: {error.strerror}"

    async def _aside(self, chore: Callable[[], T]) -> T:
        """Raises Refusal if the start-up timeout or a signal comes first."""
        # A healthy file system still answers then, and a signal is passed on to the other ranks.
        time_left = self._since + self.timeout - self._loop.now
        with contextlib.suppress(background.Unanswered):
            return await background.call(
                self._loop, chore, time_left, self._runtime.ending, _LAST_WAIT
            )
        self._runtime.leave_if_told()
        folder, waited = os.path.dirname(self.path), text.duration(self.timeout)
        problem = f"the ranks find each other in {folder}, whose file system does not answer"
        raise Refusal(f"{problem}; gave up after {waited}. {ADVICE}", codes.TIMED_OUT)
