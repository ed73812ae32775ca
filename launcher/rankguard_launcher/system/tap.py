"""A pipe for a child's output that keeps its last lines, and may pass it on to outlets."""

import fcntl
import os
import termios
import tty
from collections.abc import Callable, Sequence

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.writer import Writer

_CHUNK = 1 << 16
_BACKLOG = 16  # chunks; past this the child waits for the reader, as it would without us


class Tap:
    def __init__(
        self, loop: Loop, writers: Sequence[Writer] = (), like: int = -1, kept: int = _CHUNK
    ) -> None:
        """If the descriptor `like` is a terminal, so is the child's end, for bars and colour."""
        self.on_data: Callable[[bytes], object] = lambda _: None
        self.on_release: Callable[[], object] = lambda: None
        self._loop, self._writers, self._kept = loop, writers, kept
        # The caller closes `writing`.
        self.reading, self.writing = _terminal(like) if os.isatty(like) else os.pipe()
        self._tail = b""
        os.set_blocking(self.reading, False)
        self._resume()

    def tail(self) -> bytes:
        self.drain()
        return self._tail

    def drain(self) -> None:
        """Read what has been written, but do not chase a child that goes on writing."""
        left = _BACKLOG * _CHUNK
        while left > 0 and (size := self._read()):
            left -= max(size, 4096)

    def close(self) -> None:
        if self.reading >= 0:
            self._loop.forget(self.reading)
            os.close(self.reading)
            self.reading = -1
            self.on_release()

    def _resume(self) -> None:
        if self.reading < 0:
            return
        if slow := next((writer for writer in self._writers if writer.backlog > _BACKLOG), None):
            self._loop.forget(self.reading)
            slow.when_idle(self._resume)
        else:
            self._loop.watch(self.reading, self._read)

    def _read(self) -> int:
        try:
            data = os.read(self.reading, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal ends; or it is closed already
            data = b""
        self._tail = (self._tail + data)[-self._kept :]
        if not data or any(writer.is_closed for writer in self._writers):  # SIGPIPE is its due
            self.close()
            return 0
        self.on_data(data)
        for writer in self._writers:
            writer.write(data)
        if any(writer.backlog > _BACKLOG for writer in self._writers):
            self._resume()
        return len(data)


def last_lines(tail: bytes, count: int = 10) -> str:
    """Of a bar, only its last state."""
    lines = tail.decode(errors="replace").strip().replace("\r\n", "\n").split("\n")
    return "\n".join(line.rpartition("\r")[2][:500] for line in lines[-count:])


def _terminal(like: int) -> tuple[int, int]:
    try:
        ours, theirs = os.openpty()
    except OSError:  # a container may have none
        return os.pipe()
    tty.setraw(theirs)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, fcntl.ioctl(like, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs
