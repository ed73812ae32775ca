"""`heartbeat` and `should_stop`: a store and a load on the board, until a notice comes.

A rank publishes its step before it reads the gate. On a notice, supervisors freeze the gates, read
the steps, and agree on the highest plus one. So no rank has answered False for the agreed step, and
no rank ever waits for another's code.

A vote among the ranks would deadlock against a rank that waits in a collective.
"""

from __future__ import annotations

import contextlib
import operator
import os
import select
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType
from typing import Any

from rankguard._process.attachment import attached
from rankguard._wire import job
from rankguard._wire.board import BEATS, DECIDED, FROZEN, GATE, NO_STEP, STEP, STOP_AT, WHEN

_NEVER = 2**63


def heartbeat() -> None:
    """Mark progress for the stall watchdog."""
    board = _board or _attach()
    board[BEATS] += 1
    board[WHEN] = monotonic_ns()


def should_stop(step: int | None = None) -> bool:
    """True once a stop notice or an ending signal has come.

    With increasing steps this is also a heartbeat, and every rank gets True from the same step.
    """
    stopper = _stopper or _first_call()
    if stopper.unarmed:
        stopper.arm()
    board = stopper.board
    if step is not None:
        if step > board[STEP]:
            board[STEP] = step
            board[BEATS] += 1
            board[WHEN] = monotonic_ns()
        if step >= stopper.next_multiple:
            stopper.reach_multiple(operator.index(step))
    return stopper.answer(step) if board[GATE] or stopper.stopped else False


def arm() -> None:
    """See to the signals as the first should_stop() does, and ask nothing."""
    stopper = _stopper or _first_call()
    if stopper.unarmed:
        stopper.arm()


def stopping() -> bool:
    """Whether should_stop() has given True in this process."""
    return bool(_stopper and _stopper.stopped)


def survives_term() -> bool:
    return _stopper is not None and not _stopper.unarmed


def _is_daemon_worker() -> bool:
    """A pool or a data loader ends its workers with TERM, and waits for them."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.current_process().daemon)


def _survive_notices() -> None:
    """Slurm may send a notice to every process, and the supervisor will tell us of it.

    It is ignored behind Python's back, as some frameworks take a signal only if nobody has.
    """
    import ctypes

    with open("/proc/self/status") as status:
        caught = int(status.read().partition("SigCgt:")[2].split()[0], 16)
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        if not caught >> (signum - 1) & 1:
            ctypes.CDLL(None).signal(signum, ctypes.c_void_p(signal.SIG_IGN))


class _Stopper:
    def __init__(self) -> None:
        self._attachment = attached()
        self.board = self._attachment.board
        self.stopped = False
        self.next_multiple = NO_STEP if self._attachment.exit_every_steps else _NEVER
        self.unarmed = job.role != "server"  # a server has seen to its signals
        self._warned = False
        self._earlier: dict[int, Callable[[int, FrameType | None], Any] | int | None] = {}
        self._attachment.tell("polls")

    def arm(self) -> None:
        supervised = self._attachment.channel is not None
        if supervised:
            _survive_notices()
        if supervised and _is_daemon_worker():
            self.unarmed = False
        elif threading.current_thread() is threading.main_thread():
            notices = () if supervised else (signal.SIGUSR1, signal.SIGUSR2)
            for signum in (signal.SIGTERM, *notices):
                self._earlier[signum] = signal.signal(signum, self._on_signal)
            self.unarmed = False
        elif supervised:
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                with contextlib.suppress(OSError):
                    self._attachment.shield()
            self.unarmed = False
        elif not self._warned:
            self._warned = True
            with contextlib.suppress(RuntimeWarning):  # even where warnings are errors
                warnings.warn(
                    "rankguard.should_stop() cannot see signals until the main thread has called "
                    "it once, or the program runs under rankguard",
                    RuntimeWarning,
                    stacklevel=3,
                )

    def disarm(self) -> None:
        for signum, handler in self._earlier.items():
            if signal.getsignal(signum) == self._on_signal:
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def reach_multiple(self, step: int) -> None:
        """Every rank sees the same steps, so this notice needs no agreement."""
        every = self._attachment.exit_every_steps
        if self.next_multiple == NO_STEP:
            self.next_multiple = (step // every + 1) * every
        else:
            self.next_multiple = _NEVER
            self._attachment.tell("notice", f"step {step} was reached (--exit-every-steps)")
            self._stop()

    def answer(self, step: int | None) -> bool:
        if step is None:
            self._stop()
        elif not self.stopped:
            self._await_decision()
            if step >= self.board[STOP_AT]:
                self._stop()
        return self.stopped

    def _stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._attachment.tell("heeded")

    def _await_decision(self) -> None:
        # Shared memory has no wake-up that several threads and a signal handler could share,
        # and a decision takes milliseconds, once in a job.
        hangup = select.poll()
        if self._attachment.channel:
            hangup.register(self._attachment.channel.socket, select.POLLRDHUP)
        while self.board[GATE] == FROZEN:
            if hangup.poll(2):
                self._decide_alone()

    def _decide_alone(self) -> None:
        self.board[STOP_AT] = NO_STEP
        self.board[GATE] = DECIDED

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        try:
            if self._attachment.channel:
                os.write(self._attachment.term_line(), b"!")
            else:
                self._decide_alone()
        except OSError:
            self._decide_alone()
        if callable(earlier := self._earlier.get(signum)):
            earlier(signum, frame)


_board: memoryview | None = None
_stopper: _Stopper | None = None
_lock = threading.RLock()


def _attach() -> memoryview:
    global _board
    _board = attached().board
    return _board


def _first_call() -> _Stopper:
    global _stopper
    with _lock:
        _stopper = _stopper or _Stopper()
        return _stopper


def _after_fork() -> None:
    global _board, _stopper, _lock
    if _stopper:
        _stopper.disarm()
    _board, _stopper, _lock = None, None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
