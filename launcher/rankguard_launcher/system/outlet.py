"""One of our output streams, written in order and off the loop, since its reader may be slow."""

import os
import select
import stat

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.worker import Worker


class Outlet(Worker):
    def __init__(self, loop: Loop, fd: int) -> None:
        super().__init__(loop)
        self.is_closed = False  # its reader is gone
        self.fd = fd

    def write(self, data: bytes) -> None:
        self.do(lambda: self._put(data))

    def end(self) -> None:
        """No more is to come."""

    def close(self) -> None:
        """Let go of what is its own."""

    def _put(self, data: bytes) -> None:
        self.is_closed = not write_lines(self.fd, data)


def write_lines(fd: int, data: bytes) -> bool:
    """A pipe may mix another's bytes into a long write, so ours are short, of whole lines."""
    start = 0
    if len(data) > select.PIPE_BUF and not stat.S_ISREG(os.fstat(fd).st_mode):
        while end := data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or (
            data.find(b"\n", start) + 1
        ):
            if not write_fully(fd, data[start:end]):
                return False
            start = end
    return write_fully(fd, data[start:])


def write_fully(fd: int, data: bytes) -> bool:
    """False if its reader is gone."""
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # whoever shares the stream has made it non-blocking
            select.select((), (fd,), ())
        except OSError as error:
            return not isinstance(error, BrokenPipeError)
    return True
