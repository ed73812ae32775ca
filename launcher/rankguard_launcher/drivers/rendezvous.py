"""The file in which rank 0 leaves its ticket, until all have joined.

Its file system may hang, so every call is made off the loop, and every wait has an end.
"""

import errno
import os
from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store
from rankguard_launcher.sites import pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.worker import Worker

T = TypeVar("T")
ADVICE = (
    "Set --state-dir to a folder that all hosts share, give --rdzv-endpoint, "
    "or put rankguard in front of the launcher."
)
_LAST_WAIT = 2.0  # for the file system, once the job is over or has had a signal


class Rendezvous:
    def __init__(self, runtime: Runtime, place: Place, settings: Settings) -> None:
        self._runtime, self._loop, self._state_dir = runtime, runtime.loop, settings.state_dir
        self._worker = Worker(runtime.loop)
        self.timeout, self._since = settings.startup_timeout, runtime.loop.now
        self._is_published = False
        name = pmi.launch_name(place, os.environ)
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
                why = f"cannot write {self.path}, by which ranks find each other: {error.strerror}"
                self._loop.from_thread(lambda: on_failure(why))

        self._is_published = True
        self._runtime.guard.note(rendezvous=self.path)
        self._worker.do(write)

    async def published(self, ticket: str) -> None:
        """For one that has nothing to do until the ticket is there."""
        problems: list[str] = []
        self.publish(ticket, problems.append)
        await self._await_calls()
        if problems:
            raise Refusal(problems[0], codes.CANNOT_START)

    def withdraw(self) -> None:
        if self._is_published:
            self._is_published = False
            self._worker.do(lambda: tickets.withdraw(self.path))

    async def withdrawn(self) -> None:
        self.withdraw()
        await self._worker.finish(_LAST_WAIT)

    async def _aside(self, chore: Callable[[], T]) -> T:
        def run() -> None:
            try:
                results.append(chore())
            except OSError as error:
                errors.append(error)

        results, errors = list[T](), list[OSError]()
        self._worker.do(run)
        await self._await_calls()
        if errors:
            raise errors[0]
        return results[0]

    async def _await_calls(self) -> None:
        """Raises Refusal if the start-up timeout or a signal comes first."""
        done: list[bool] = []
        self._worker.when_idle(lambda: done.append(True))
        time_left = self._since + self.timeout - self._loop.now
        await self._loop.until(lambda: done or self._ending(), time_left)
        # A healthy file system still answers, and a signal is then passed on to the other ranks.
        if await self._loop.until(lambda: done, _LAST_WAIT):
            return
        if event := self._ending():
            raise Refusal("", 128 + event.signum if isinstance(event, p.Signalled) else codes.LOST)
        folder, waited = os.path.dirname(self.path), text.duration(self.timeout)
        problem = f"the ranks find each other in {folder}, whose file system does not answer"
        raise Refusal(f"{problem}; gave up after {waited}. {ADVICE}", codes.TIMED_OUT)

    def _ending(self) -> p.Message | None:
        return next((e for e in self._runtime.unheard if isinstance(e, p.Signalled | p.Lost)), None)
