"""What the worker process has, whatever its part: a loop, children, signals and standard error."""

import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from typing import NoReturn

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import guard
from rankguard_launcher.system.children import Children
from rankguard_launcher.system.loop import Loop, describe
from rankguard_launcher.system.outlet import Outlet, write_fully
from rankguard_launcher.system.signals import Signals

_FLUSH_WAIT = 5.0  # for a slow reader of our standard error


class Runtime:
    def __init__(
        self, after_kill: guard.AfterKill = lambda *_: codes.LOST, ranks_have_terminal: bool = False
    ) -> None:
        self.guard = guard.split(after_kill, ranks_have_terminal)
        self.loop = Loop()
        self.children = Children()
        self.stderr = Outlet(self.loop, 2)
        self.reader_has_until = 0.0  # to take our last lines, if that is later than _FLUSH_WAIT
        self.null = os.open(os.devnull, os.O_RDWR)
        self.unheard: list[p.Message] = []  # signals and the like, until someone listens
        self._listener: Callable[[p.Message], object] = self.unheard.append
        self.signals = Signals(
            self.loop, self.guard.signals, lambda event: self._listener(event), self.children.reap
        )
        self.loop.on_trouble = self.say

    def listen(self, listener: Callable[[p.Message], object]) -> None:
        self._listener = listener
        while self.unheard:
            listener(self.unheard.pop(0))

    def say(self, message: str) -> None:
        self.stderr.write_own(text.prefixed(message))

    def run(self, main: "Callable[[Runtime], Awaitable[int]]") -> NoReturn:
        try:
            self.loop.start(self._exit_after(main))
            self.loop.run()
        except Exception as error:
            write_to_stderr(text.prefixed(f"internal error {describe(error)}; ending the job"))
            os.kill(os.getpid(), signal.SIGKILL)  # the guard cleans up, as after any other death
            raise

    async def _exit_after(self, main: "Callable[[Runtime], Awaitable[int]]") -> None:
        """With main's code, and without the shutdown in which a late TERM would change it."""
        try:
            code = await main(self)
        except text.Refusal as refusal:
            code = refusal.code
            if str(refusal):
                self.say(str(refusal))
        await self.stderr.finish(max(_FLUSH_WAIT, self.reader_has_until - self.loop.now))
        os._exit(code)


def write_to_stderr(data: bytes) -> None:
    with contextlib.suppress(OSError):
        write_fully(2, data)
