"""Asking a Python rank whether it ever comes back from MPI, which no look from outside can show.

A rank that makes one long call after another is in the library at every look. But Python runs a
signal's handler only between calls. So we send SIGURG, and the start-up hook's handler answers.
"""

import signal

from rankguard_launcher.system.procfs import Process

_PATIENCE = 10  # times the longest that an answer has taken


class Returns:
    def __init__(self) -> None:
        self.can_answer: set[int] = set()  # pids
        self.longest = 0.0
        self._asked_at: float | None = None

    def has_stayed(self, process: Process, now: float) -> bool:
        """Whether a process that is in MPI has been in one call for too long to be working."""
        if process.pid not in self.can_answer:
            return True
        if self._asked_at is None:
            self._asked_at = now
            process.send(signal.SIGURG)
        return now >= self._asked_at + _PATIENCE * self.longest

    def hear(self, now: float) -> None:
        if self._asked_at is not None:
            self.longest, self._asked_at = max(self.longest, now - self._asked_at, 0.1), None
