"""A copy of a stream in a file. A disk that is full or hangs costs a warning, and never the job."""

import contextlib
import os
from collections.abc import Callable, Sequence

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.writer import Writer

_LONGEST_LINE = 1 << 20


class LogFile(Writer):
    def __init__(
        self, loop: Loop, path: str, patience: float, warn: Callable[[str], object]
    ) -> None:
        """Past `patience` seconds of waiting for the disk, output is left out until it answers."""
        super().__init__(loop, -1)
        self._path, self._patience, self._warn = path, patience, warn
        self._is_stuck = self._has_failed = False
        self.do(self._open)

    @property
    def backlog(self) -> int:
        return 0 if self._is_stuck else super().backlog

    def write(self, data: bytes) -> None:
        if not self._is_stuck:
            super().write(data)

    def when_idle(self, callback: Callable[[], object]) -> None:
        def give_up() -> None:
            self._is_stuck = True
            self._complain("the file system does not answer")
            timer.cancel()
            callback()

        def caught_up() -> None:
            self._is_stuck = False
            if timer.callback:
                timer.cancel()
                callback()

        timer = self._loop.later(0 if self._is_stuck else self._patience, give_up)
        super().when_idle(caught_up)

    def close(self) -> None:
        self.do(self._close)

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.fd)

    def _open(self) -> None:
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self.fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            self._fail(error)

    def _put(self, data: bytes) -> None:
        """It tries again each time, since a full disk may be cleared."""
        try:
            while data and self.fd >= 0:
                data = data[os.write(self.fd, data) :]
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._loop.from_thread(lambda: self._complain(error.strerror or str(error)))
            self._loop.from_thread(lambda: self.on_error(error))

    def _complain(self, why: str) -> None:
        self._warn(f"cannot write {self._path} ({why}); the job goes on")


class Excerpts(LogFile):
    """Only the lines that hold one of some words, each behind a label."""

    def select(self, label: str, words: Sequence[str]) -> "Excerpts":
        self._label, self._words = os.fsencode(label), list(map(os.fsencode, words))
        self._held = b""
        return self

    def _put(self, data: bytes) -> None:
        *lines, rest = (self._held + data).split(b"\n")
        self._held = rest[-_LONGEST_LINE:]
        chosen = (line for line in lines if any(word in line for word in self._words))
        super()._put(b"".join(self._label + line + b"\n" for line in chosen))
