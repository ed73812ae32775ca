"""The signals that come to a guard or a thin parent, as events: one for each time one was sent.

Only those two learn who sent a signal. Slurm sends one to its task's process group, which is one of
them; or, with most kinds of proctrack, to every process of the step. Then the hub or the agent
gets the signal too, which shows that the program has had its own.
"""

import os
import signal
from collections.abc import Callable, Mapping
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model.repeats import SAME_SIGNAL, Repeats
from rankguard_launcher.system import forks, guard
from rankguard_launcher.system.loop import Loop

SAME_SIGNAL_WAIT = 0.2  # for Slurm to get from one of a host's processes to the next


def _harmless(ignored: set[int]) -> set[int]:
    return {*guard.PASSED_ON, *ignored} - {signal.SIGCONT}


class Handlers:
    """The signals that come to this very process, and those that its guard passes on."""

    def __init__(self, loop: Loop, on_child: Callable[[], object]) -> None:
        self._loop, self._on_child = loop, on_child
        self._signals: Signals | None = None
        self._came_at: dict[int, float] = {}
        self._direct, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pipes = [self._direct]
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        # These get no handler, so that our children inherit what we did. They wait, blocked.
        self._blocked = _harmless(forks.IGNORED)
        for signum in {*guard.WATCHED} - self._blocked:
            signal.signal(signum, lambda *_: None)
        loop.watch(self._direct, self._read)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._blocked)

    def report_to(self, signals: "Signals", from_guard: int | None) -> None:
        self._signals = signals
        if from_guard:
            os.set_blocking(from_guard, False)
            self._pipes.insert(0, from_guard)
            self._loop.watch(from_guard, self._read)

    def came_at(self, signum: int) -> float:
        if signum in self._blocked and signal.sigtimedwait([signum], 0):
            self._came_at[signum] = self._loop.now
        return self._came_at.get(signum, -inf)

    def _read(self) -> None:
        """Signals first, then exits: a child may have died of the very same signal."""
        exits, signals = False, self._signals
        for pipe in list(self._pipes):
            try:
                data = os.read(pipe, 4096)
            except BlockingIOError:
                continue
            if signals and not data:
                self._pipes.remove(pipe)
                self._loop.forget(pipe)
                signals.on_event(p.Lost("rankguard itself was killed", reachable=True))
            for byte in data:
                signum, by_slurm = byte & ~guard.FROM_SLURM, bool(byte & guard.FROM_SLURM)
                exits |= signum == signal.SIGCHLD
                if pipe == self._direct:
                    self._came_at[signum] = self._loop.now
                if signals and pipe != self._direct:
                    signals.came_to_guard(signum, by_slurm)
                elif signals and signum != signal.SIGCHLD:
                    signals.came_to("hub or agent", signum)
        if exits:
            self._on_child()


class Signals:
    def __init__(
        self,
        loop: Loop,
        on_event: Callable[[p.Message], object],
        environ: Mapping[str, str],
        ignored: set[int],
        own: Handlers,
    ) -> None:
        self.on_event, self.ignored = on_event, ignored
        self._loop, self._own, self._is_under_slurm = loop, own, "SLURM_JOB_ID" in environ
        self._repeats, self._interrupts = Repeats(), 0
        # By signal: when Slurm's came to the guard, and when we last asked.
        self._from_slurm_at: dict[int, float] = {}
        self._asked_at: dict[int, float] = {}

    def came_to_guard(self, signum: int, by_slurm: bool) -> None:
        if by_slurm:
            self._from_slurm_at[signum] = self._loop.now
        self._count("guard", signum, by_slurm)

    def came_to(self, receiver: str, signum: int) -> None:
        """To a process other than the guard, whose copy would say whether Slurm has sent it."""
        if self._is_under_slurm and signum not in (signal.SIGTSTP, signal.SIGCONT):
            self._loop.later(SAME_SIGNAL_WAIT / 2, lambda: self._count(receiver, signum))
        else:
            self._count(receiver, signum)

    def unless_slurm_delivers(self, signum: int, deliver: Callable[[], object]) -> None:
        """Slurm has sent this signal to some part of the job, and may send it to ours."""
        self._loop.start(self._deliver_if_needed(signum, deliver))

    async def _deliver_if_needed(self, signum: int, deliver: Callable[[], object]) -> None:
        loop = self._loop
        since = min(self._asked_at.get(signum, -inf), loop.now - SAME_SIGNAL)
        await loop.until(lambda: self._from_slurm_at.get(signum, -inf) > since, SAME_SIGNAL)
        came_to_all = await loop.until(lambda: self._own.came_at(signum) > since, SAME_SIGNAL_WAIT)
        self._asked_at[signum] = loop.now
        if not came_to_all:
            deliver()

    def _count(self, receiver: str, signum: int, by_slurm: bool = False) -> None:
        harmless = _harmless(self.ignored)
        if signum in {signal.SIGTSTP, signal.SIGCONT} - harmless:
            self.on_event(p.Paused(signum == signal.SIGTSTP))
        elif not self._repeats.is_new(signum, receiver, self._loop.now):
            pass
        elif signum in harmless and receiver == "guard":
            self.on_event(p.Relay(signum, False, by_slurm))
        elif signum in guard.ENDING:
            self._interrupts += signum == signal.SIGINT
            again = signum == signal.SIGINT and self._interrupts > 1
            self.on_event(p.Signalled(signum, again, by_slurm=by_slurm))
        else:
            self.on_event(p.Noticed(f"{text.signal_name(signum)} was received", signum, by_slurm))
