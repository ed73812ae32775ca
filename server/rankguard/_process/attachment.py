"""This process's board and channel, made on first use. Without a supervisor they are local."""

from __future__ import annotations

import _thread
import faulthandler
import os
import signal

from rankguard._wire import board, job
from rankguard._wire.channel import Channel


class Attachment:
    def __init__(self, purpose: str, at: tuple[str, str] | None = None) -> None:
        self.channel: Channel | None = None
        self.exit_every_steps = 0
        self._lock = _thread.RLock()  # a signal handler may call in while it is held
        self._term: Channel | None = None
        try:
            if job.supervised or at:
                channel = Channel(purpose, "task" if at else job.role, at=at)
                (self.exit_every_steps,) = channel.receive()
                self.channel = channel
        except OSError:  # the variable has outlived its job
            pass
        if self.channel:
            fd = self.channel.fds.pop(0)
            self.board = board.view(fd)
            os.close(fd)
        else:
            self.board = board.view(-1)
            self.board[board.STEP] = board.NO_STEP

    def tell(self, *message: object) -> None:
        if self.channel:
            with self._lock:
                try:  # noqa: SIM105
                    self.channel.send(*message)
                except OSError:  # the supervisor is gone, and this process is about to be
                    pass

    def term_line(self) -> int:
        """A descriptor on which any write tells the supervisor that this process caught TERM."""
        self._term = self._term or Channel("term")
        return self._term.socket.fileno()

    def shield(self) -> None:
        """Survive TERM and report it, whichever thread calls and whatever holds the GIL.

        faulthandler has the one handler that any thread may install and that runs in C. Unlike
        an ignored signal, it is not passed on to programs that this one starts.
        """
        faulthandler.register(signal.SIGTERM, self.term_line(), all_threads=False)

    def abandon(self) -> None:
        """In a forked child: let go of what is the parent's."""
        if self._term:
            faulthandler.unregister(signal.SIGTERM)
        for channel in (self.channel, self._term):
            if channel:
                channel.socket.close()


_lock = _thread.RLock()
_current: Attachment | None = None


def attached(purpose: str = "process") -> Attachment:
    global _current
    with _lock:
        _current = _current or Attachment(purpose)
        return _current


def _after_fork() -> None:
    global _current, _lock
    if _current:
        _current.abandon()
    _current, _lock = None, _thread.RLock()


os.register_at_fork(after_in_child=_after_fork)
