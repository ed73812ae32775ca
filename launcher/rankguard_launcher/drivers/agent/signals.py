"""Bringing signals and stop notices to this rank's programs, as often as they were sent."""

import signal
from collections.abc import Callable

from rankguard_launcher.drivers.agent.activity import Activity
from rankguard_launcher.drivers.agent.callers import Callers
from rankguard_launcher.drivers.agent.child import Child
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import guard
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.signals import SAME_SIGNAL_WAIT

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
        self._caught_term: set[int] = set()  # programs that had their TERM before we passed one on
        self._relayed = self._noticed = self._has_sent_term = False
        runtime.notes.add(has_signal=False)

    def prepare(
        self, order: p.Deliver, command: Child | None, leaving: list[int]
    ) -> Callable[[], None]:
        """Returns the delivery of a signal that ends the job, whose effects we now expect."""

        def deliver() -> None:
            had_it = self._caught_term if signum == signal.SIGTERM else set()
            for process in recipients:
                if process.pid not in had_it and process.pid not in leaving:
                    process.send(signum)
                    if (now := process.refreshed()) and now.state == "T":
                        process.send(signal.SIGCONT)  # a stopped process handles nothing
            had_it.clear()
            self._runtime.notes.add(has_signal=True)
            self._has_sent_term |= signum == signal.SIGTERM
            if command:
                command.check()

        if order.by_slurm:
            self._runtime.notes.add(has_signal=True)
        self.signum = signum = order.signum
        recipients = command.expect(signum) if command and not command.gone else []
        return lambda: self._once(order, deliver)

    def relay(self, order: p.Relay, command: Child | None) -> None:
        def relay() -> None:
            for process in handlers:
                process.send(signum)

        signum, is_quit = order.signum, order.is_notice and order.signum == signal.SIGQUIT
        handlers = command.handlers(signum) if command else []
        self._once(order, relay)
        if handlers and order.is_notice:
            self._relayed = True
            self._send(p.NoticeHeeded())
        elif is_quit and command and not command.gone and not self._polled():
            self._send(p.Signalled(signum, by_slurm=order.by_slurm))  # as it would end without us

    def _once(self, order: p.Deliver | p.Relay, deliver: Callable[[], None]) -> None:
        if order.by_slurm:
            self._runtime.signals.unless_slurm_delivers(order.signum, deliver)
        else:
            deliver()

    def freeze(self) -> None:
        def report_step() -> None:
            heard = self._polled() or self._relayed
            self._send(p.StepFrozen(self._activity.step(), heard))

        self._noticed = True
        self._activity.freeze()
        self._loop.later(_FREEZE_WAIT, report_step)

    def came_to_server(self, signum: int) -> None:
        """A busy server may report it long after we had it too."""
        if not (self.signum if signum in guard.ENDING else self._noticed):
            self._runtime.signals.came_to("server", signum)

    def term_came_to(self, pid: int, is_our_child: bool) -> None:
        def dismiss() -> None:
            """No TERM came for the job, so this one was the word of a script or a parent."""
            if not self.signum:
                self._caught_term.discard(pid)
                self._activity.dismiss(pid)

        if not self._has_sent_term:
            self._caught_term.add(pid)
        if not is_our_child:
            self._loop.later(SAME_SIGNAL_WAIT, dismiss)
        elif not self.signum:  # or it is our own, which may be only for a regrouping
            self._runtime.signals.came_to(f"pid {pid}", signal.SIGTERM)

    def _polled(self) -> bool:
        self._callers.drain()
        return any(each.polls for each in self._activity.programs)
