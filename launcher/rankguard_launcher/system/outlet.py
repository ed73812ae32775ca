"""One of our output streams, written in order and off the loop, since its reader may be slow."""

import os
import select

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.worker import Worker


class Outlet(Worker):
    def __init__(self, loop: Loop, fd: int) -> None:
        super().__init__(loop)
        self.is_closed = False  # its reader is gone
        self._fd = fd

    def write(self, data: bytes) -> None:
        def chore() -> None:
            self.is_closed = not write_fully(self._fd, data)

        self.do(chore)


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
