"""One of our output streams, written in order and off the loop, since its reader may be slow."""

import contextlib
import os
import select
import stat
from collections.abc import Callable
from functools import partial

from rankguard_launcher.system.background import Background
from rankguard_launcher.system.loop import Loop


class Writer(Background):
    def __init__(self, loop: Loop, fd: int) -> None:
        super().__init__(loop)
        self.is_closed = False  # its reader is gone, or a write has failed
        self.on_error: Callable[[OSError], object] = lambda _: None
        self.fd = fd

    def write(self, data: bytes) -> None:
        """The job's output."""
        self.do(lambda: self._try(data))

    def write_own(self, data: bytes) -> None:
        """A message of ours, whose loss is not the job's error."""

        def put() -> None:
            with contextlib.suppress(OSError):
                self._put(data)

        self.do(put)

    def end(self) -> None:
        """No more is to come."""

    def close(self) -> None:
        """Let go of what is its own."""

    def _try(self, data: bytes) -> None:
        try:
            self._put(data)
        except OSError as error:
            is_news = not self.is_closed and not isinstance(error, ConnectionError)
            if is_news:  # before the writer can learn of it, so that it is the first cause
                self._loop.from_thread(partial(self.on_error, error))
            self.is_closed = True

    def _put(self, data: bytes) -> None:
        write_lines(self.fd, data)


def write_lines(fd: int, data: bytes) -> None:
    """A pipe may mix another's bytes into a long write, so ours are short, of whole lines."""
    start = 0
    if len(data) > select.PIPE_BUF and not stat.S_ISREG(os.fstat(fd).st_mode):
        while end := data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or (
            data.find(b"\n", start) + 1
        ):
            write_fully(fd, data[start:end])
            start = end
    write_fully(fd, data[start:])


def write_fully(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # whoever shares the stream has made it non-blocking
            select.select((), (fd,), ())
