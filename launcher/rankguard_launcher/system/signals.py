"""The signals that come to one rankguard, as events: one for each time that a signal was sent.

A signal may come to the guard, to the worker, or to both. Only the guard learns who sent it.
Slurm sends one to its task's process group, which is the guard; or, with most kinds of proctrack,
to every process of the step. Then the worker gets it too, and so has the program.
"""

import os
import signal
from collections.abc import Callable
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model.repeats import SAME_SIGNAL, Repeats
from rankguard_launcher.system import forks, guard
from rankguard_launcher.system.loop import Loop

SAME_SIGNAL_WAIT = 0.2  # for Slurm to get from one of a host's processes to the next


class Signals:
    def __init__(
        self,
        loop: Loop,
        from_guard: int,
        on_event: Callable[[p.Message], object],
        on_child: Callable[[], object],
    ) -> None:
        self._loop, self._from_guard = loop, from_guard
        self._on_event, self._on_child = on_event, on_child
        self._is_under_slurm = "SLURM_JOB_ID" in os.environ
        self._repeats, self._interrupts = Repeats(), 0
        # By signal: when Slurm's came to the guard; when one came to us; when we last asked.
        self._from_slurm_at: dict[int, float] = {}
        self._direct_at: dict[int, float] = {}
        self._asked_at: dict[int, float] = {}
        direct, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        # These get no handler, so that our children inherit what we did. They wait, blocked.
        self._harmless = {*guard.PASSED_ON, *forks.IGNORED} - {signal.SIGCONT}
        for signum in {*guard.WATCHED} - self._harmless:
            signal.signal(signum, lambda *_: None)
        os.set_blocking(from_guard, False)
        self._pipes = [from_guard, direct]
        for pipe in self._pipes:
            loop.watch(pipe, self._read)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._harmless)

    def came_to(self, receiver: str, signum: int) -> None:
        """To a process other than the guard, whose copy would say whether Slurm has sent it."""
        if self._is_under_slurm:
            self._loop.later(SAME_SIGNAL_WAIT / 2, lambda: self._count(receiver, signum))
        else:
            self._count(receiver, signum)

    def unless_slurm_delivers(self, signum: int, deliver: Callable[[], object]) -> None:
        """Slurm has sent this signal to some part of the job, and may send it to ours."""
        self._loop.start(self._deliver_if_needed(signum, deliver))

    async def _deliver_if_needed(self, signum: int, deliver: Callable[[], object]) -> None:
        def came_to_us() -> bool:
            if signum in self._harmless and signal.sigtimedwait([signum], 0):
                self._direct_at[signum] = loop.now
            return self._direct_at.get(signum, -inf) > since

        loop = self._loop
        since = min(self._asked_at.get(signum, -inf), loop.now - SAME_SIGNAL)
        await loop.until(lambda: self._from_slurm_at.get(signum, -inf) > since, SAME_SIGNAL)
        came_to_all = await loop.until(came_to_us, SAME_SIGNAL_WAIT)
        self._asked_at[signum] = loop.now
        if not came_to_all:
            deliver()

    def _read(self) -> None:
        """Signals first, then exits: a child may have died of the very same signal."""
        exits = False
        for pipe in list(self._pipes):
            try:
                data = os.read(pipe, 4096)
            except BlockingIOError:
                continue
            if not data:
                self._pipes.remove(pipe)
                self._loop.forget(pipe)
                self._on_event(p.Lost("rankguard itself was killed", reachable=True))
            for byte in data:
                signum, by_slurm = byte & ~guard.FROM_SLURM, bool(byte & guard.FROM_SLURM)
                if signum == signal.SIGCHLD:
                    exits = True
                elif signum in {signal.SIGTSTP, signal.SIGCONT} - self._harmless:
                    self._on_event(p.Paused(signum == signal.SIGTSTP))
                elif pipe == self._from_guard:
                    if by_slurm:
                        self._from_slurm_at[signum] = self._loop.now
                    self._count("guard", signum, by_slurm)
                else:
                    self._direct_at[signum] = self._loop.now
                    if signum != signal.SIGVTALRM:  # which is the timer of patterns.py
                        self.came_to("worker", signum)
        if exits:
            self._on_child()

    def _count(self, receiver: str, signum: int, by_slurm: bool = False) -> None:
        if not self._repeats.is_new(signum, receiver, self._loop.now):
            return
        if signum in self._harmless and receiver == "guard":
            self._on_event(p.Relay(signum, False, by_slurm))
        elif signum in guard.ENDING:
            self._interrupts += signum == signal.SIGINT
            again = signum == signal.SIGINT and self._interrupts > 1
            self._on_event(p.Signalled(signum, again, by_slurm=by_slurm))
        else:
            self._on_event(p.Noticed(f"{text.signal_name(signum)} was received", signum, by_slurm))
