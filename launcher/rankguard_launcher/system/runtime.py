"""What the worker process has, whatever its part: a loop, children, signals and standard error."""

import os
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from math import inf
from typing import NoReturn

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import guard
from rankguard_launcher.system.children import Children
from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.outlet import Outlet, write_fully

_FLUSH_WAIT = 5.0  # for a slow reader of our standard error
_JUST_NOW = 2.0


class Runtime:
    def __init__(self, after_kill: guard.AfterKill = lambda *_: codes.LOST) -> None:
        self.guard = guard.split(after_kill)
        self.loop = Loop()
        self.children = Children()
        self.stderr = Outlet(self.loop, 2)
        self.reader_has_until = 0.0  # to take our last lines, if that is later than _FLUSH_WAIT
        self.null = os.open(os.devnull, os.O_RDWR)
        self.unheard: list[p.Message] = []  # signals and the like, until someone listens
        self._listener: Callable[[p.Message], object] = self.unheard.append
        self._interrupts: Counter[int] = Counter()
        self._direct, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        self._came_at: dict[tuple[int, int], float] = {}
        for signum in set(guard.watched_signals()) - set(guard.PASSED_ON):
            signal.signal(signum, lambda *_: None)
        os.set_blocking(self.guard.signals, False)
        self._pipes = [self.guard.signals, self._direct]
        for pipe in self._pipes:
            self.loop.watch(pipe, self.read_signals)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def listen(self, listener: Callable[[p.Message], object]) -> None:
        self._listener = listener
        while self.unheard:
            listener(self.unheard.pop(0))

    def read_signals(self) -> None:
        """Signals first, then exits: a child may have died of the very same signal."""
        exits = False
        for pipe in list(self._pipes):
            try:
                signums = os.read(pipe, 4096)
            except BlockingIOError:
                continue
            if not signums:
                self._pipes.remove(pipe)
                self.loop.forget(pipe)
                self._listener(p.Lost("rankguard itself was killed", reachable=True))
            for byte in signums:
                self._came_at[pipe, byte] = self.loop.now
                signum = byte & ~guard.FROM_SLURM
                if signum == signal.SIGCHLD:
                    exits = True
                else:
                    self._listener(self._meaning(signum, pipe))
        if exits:
            self.children.reap()

    def came_to_all(self, signum: int) -> bool:
        """Whether Slurm has just sent this to every process, and not only to its task's group."""
        self.read_signals()
        ways = (self.guard.signals, signum | guard.FROM_SLURM), (self._direct, signum)
        return all(self._came_at.get(way, -inf) > self.loop.now - _JUST_NOW for way in ways)

    def _meaning(self, signum: int, pipe: int) -> p.Message:
        if signum in guard.PASSED_ON:
            return p.Relay(signum, is_notice=False)
        if signum in guard.NOTICES:
            return notice_of(signum)
        if signum in guard.ENDING:
            # One INT to all of a job's processes comes by both pipes, and is still one Ctrl-C.
            self._interrupts[pipe] += signum == signal.SIGINT
            return p.Signalled(signum, again=signum == signal.SIGINT and self._interrupts[pipe] > 1)
        return p.Paused(signum == signal.SIGTSTP)

    def say(self, message: str) -> None:
        self.stderr.write(text.prefixed(message))

    def run(self, main: "Callable[[Runtime], Awaitable[int]]") -> NoReturn:
        try:
            self.loop.start(self._exit_after(main))
            self.loop.run()
        except Exception as error:
            import traceback

            where = traceback.extract_tb(error.__traceback__)[-1]
            at = f"{os.path.basename(where.filename)}:{where.lineno}"
            write_to_stderr(text.prefixed(f"internal error at {at}: {error!r}; ending the job"))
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


def notice_of(signum: int) -> p.Noticed:
    return p.Noticed(f"{text.signal_name(signum)} was received", signum)


def write_to_stderr(data: bytes) -> None:
    write_fully(2, data)
