"""What code that starts processes works with: a loop, children, signals and standard error."""

import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from typing import NoReturn

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import forks
from rankguard_launcher.system.children import Children, OwnChildren
from rankguard_launcher.system.guard import Guard, Notes
from rankguard_launcher.system.loop import Loop, describe
from rankguard_launcher.system.signals import Handlers, Signals
from rankguard_launcher.system.writer import Writer, write_fully

FLUSH_WAIT = 5.0  # for a slow reader of our standard error


class Runtime:
    """Of this process, which is `Main`; or of one rank, which is parent_link.py's `Parent`."""

    null: int

    def __init__(
        self, loop: Loop, children: Children, signals: Signals, stderr: int, notes: Notes
    ) -> None:
        self.loop, self.children, self.signals, self.notes = loop, children, signals, notes
        self.stderr = Writer(loop, stderr)
        self.unheard: list[p.Message] = []  # signals and the like, until someone listens
        self._listener: Callable[[p.Message], object] = self.unheard.append

    def hear(self, event: p.Message) -> None:
        self._listener(event)

    def listen(self, listener: Callable[[p.Message], object]) -> None:
        self._listener = listener
        while self.unheard:
            listener(self.unheard.pop(0))

    def say(self, message: str) -> None:
        self.stderr.write_own(text.prefixed(message))

    def ending(self) -> p.Message | None:
        """A signal or a loss that should end a process that has yet to listen."""
        return next((e for e in self.unheard if isinstance(e, p.Signalled | p.Lost)), None)

    def leave_if_told(self) -> None:
        if event := self.ending():
            raise text.Refusal(
                "", 128 + event.signum if isinstance(event, p.Signalled) else codes.LOST
            )


class Main(Runtime):
    children: OwnChildren

    def __init__(self, guard: Guard | None = None, heeds_signals: bool = True) -> None:
        loop, children = Loop(), OwnChildren()
        Runtime.null = os.open(os.devnull, os.O_RDWR)
        self.handlers = Handlers(loop, children.reap)
        signals = Signals(loop, self.hear, os.environ, forks.IGNORED, self.handlers)
        super().__init__(loop, children, signals, 2, guard.notes if guard else Notes())
        if heeds_signals:
            self.handlers.report_to(signals, guard and guard.signals)
        self.reader_has_until = 0.0  # to take our last lines, if that is later than FLUSH_WAIT
        loop.on_trouble = self.say

    def run(self, main: "Callable[[Main], Awaitable[int]]") -> NoReturn:
        try:
            self.loop.start(self._exit_after(main))
            self.loop.run()
        except Exception as error:
            write_to_stderr(text.prefixed(f"internal error {describe(error)}; ending the job"))
            os.kill(os.getpid(), signal.SIGKILL)  # others clean up, as after any other death
            raise

    async def flush(self) -> None:
        await self.stderr.finish(max(FLUSH_WAIT, self.reader_has_until - self.loop.now))

    async def _exit_after(self, main: "Callable[[Main], Awaitable[int]]") -> None:
        """With main's code, and without the shutdown in which a late TERM would change it."""
        try:
            code = await main(self)
        except text.Refusal as refusal:
            code = refusal.code
            if str(refusal):
                self.say(str(refusal))
        await self.flush()
        os._exit(code)


def write_to_stderr(data: bytes) -> None:
    with contextlib.suppress(OSError):
        write_fully(2, data)
