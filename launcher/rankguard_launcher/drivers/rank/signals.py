"""Bringing signals and stop notices to this rank's programs, each once."""

import os
import signal
from collections.abc import Callable

from rankguard_launcher.drivers.rank.activity import Activity
from rankguard_launcher.drivers.rank.callers import Callers
from rankguard_launcher.drivers.rank.child import SAME_SIGNAL_WAIT, Child
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import guard
from rankguard_launcher.system.runtime import Runtime, notice_of

_FREEZE_WAIT = 0.002  # for a step stored just before the freeze to reach memory


class Signals:
    def __init__(
        self,
        runtime: Runtime,
        callers: Callers,
        activity: Activity,
        send: Callable[[p.Message], object],
    ) -> None:
        self.signum = 0  # the one that ends the job, once we have passed it on
        self._runtime, self._loop, self._send = runtime, runtime.loop, send
        self._callers, self._activity = callers, activity
        self._caught_term: set[int] = set()
        self._relayed = self._noticed = False
        # Slurm may be signalling every process, and have come to another host first.
        self._slurm_lag = SAME_SIGNAL_WAIT if "SLURM_STEP_ID" in os.environ else 0

    def prepare(self, signum: int, command: Child | None, leaving: list[int]) -> Callable[[], None]:
        """Returns the delivery of a signal that ends the job, whose effects we now expect."""

        def deliver() -> None:
            for process in recipients:
                if process.pid not in self._caught_term and process.pid not in leaving:
                    process.send(signum, signal.SIGCONT)
            if command:
                command.check()

        self.signum = signum
        recipients = command.expect(signum) if command and not command.gone else []
        return deliver

    def relay(self, order: p.Relay, command: Child | None) -> None:
        def relay() -> None:
            if not self._runtime.came_to_all(signum):
                for process in handlers:
                    process.send(signum)

        signum = order.signum
        handlers = command.handlers(signum) if command else []
        self._loop.later(self._slurm_lag, relay)
        if handlers and order.is_notice:
            self._relayed = True
            self._send(p.Heeded())
        elif signum == signal.SIGQUIT and command and not command.gone and not self._polled():
            self._send(p.Signalled(signum))  # as Ctrl-\ would end it without us

    def freeze(self) -> None:
        def report_step() -> None:
            heard = self._polled() or self._relayed
            self._send(p.Frozen(self._activity.step(), heard))

        self._noticed = True
        self._activity.freeze()
        self._loop.later(_FREEZE_WAIT, report_step)

    def came_to_server(self, signum: int) -> None:
        if signum in guard.ENDING:
            self._send(p.Signalled(signum))
        elif not self._noticed:  # a busy server may report it long after we had it too
            self._send(notice_of(signum))

    def term_came_to(self, pid: int, is_our_child: bool) -> None:
        def dismiss() -> None:
            """No TERM came for the job, so this one was the word of a script or a parent."""
            if not self.signum:
                self._caught_term.discard(pid)
                self._activity.dismiss(pid)

        self._caught_term.add(pid)
        if not is_our_child:
            self._loop.later(SAME_SIGNAL_WAIT, dismiss)
        elif not self.signum:  # or it is our own, which may be only for a regrouping
            self._send(p.Signalled(signal.SIGTERM))

    def _polled(self) -> bool:
        self._callers.drain()
        return any(each.polls for each in self._activity.programs)
