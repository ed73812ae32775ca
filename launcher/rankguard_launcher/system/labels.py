"""`--label`: a rank's number before each of its lines, on a stream that other ranks write too.

A line is held until it is whole. A bar, or a line too long to hold, goes out in pieces and stays
open. Whoever writes next ends it, and its rest then gets a label of its own.
"""

import _thread
import contextlib
import errno
import fcntl
import mmap
import os
import re
import time
from collections.abc import Iterator

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.outlet import Outlet, write_fully, write_lines

_LONGEST_HELD = 1 << 20
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


class Floor:
    """Whose turn it is on one stream, and whose line is open there, in a file that all share."""

    def __init__(self, fd: int, slot: int) -> None:
        os.ftruncate(fd, mmap.PAGESIZE)
        self._fd, self._slot = fd, slot
        self._speakers = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("q")
        self._threads = _thread.allocate_lock()  # a file's lock is the whole process's

    @contextlib.contextmanager
    def taken(self, speaker: int, stays: bool) -> Iterator[int]:
        """Gives the speaker whose line is open, or 0."""
        with self._threads:
            self._lock()
            try:
                yield self._speakers[self._slot]
                self._speakers[self._slot] = speaker if stays else 0
            finally:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._slot)

    def close(self) -> None:
        self._speakers.release()

    def _lock(self) -> None:
        while True:
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self._slot)
                return
            except OSError as error:  # the kernel takes two threads, one for each stream, for one
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)


class Labelled(Outlet):
    def __init__(self, loop: Loop, fd: int, rank: int, label: str, floor: Floor | None) -> None:
        """With no floor, a launcher merges the ranks' streams, so no line may stay open."""
        super().__init__(loop, fd)
        self._label, self._speaker, self._floor = os.fsencode(label), 2 * rank + fd, floor
        self._held = bytearray()
        self._last = b"\n"  # of the rank's bytes that have gone out

    def end(self) -> None:
        self.do(self._end_line)

    def close(self) -> None:
        if self._floor:
            self.do(self._floor.close)

    def _end_line(self) -> None:
        if self._held or self._last != b"\n":
            self._try(b"\n")

    def _put(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._emit(bytes(self._held) + lines + newline)
            self._held.clear()
        self._held += rest
        if rest and (self._last != b"\n" or b"\r" in rest or len(self._held) > _LONGEST_HELD):
            self._emit(bytes(self._held))
            self._held.clear()

    def _emit(self, data: bytes) -> None:
        label, before, self._last = self._label, self._last, data[-1:]
        text = data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
        if b"\r" in data:
            text = _REDRAW.sub(lambda _: b"\r" + label, text)
        was_ended = before != b"\n" and text.startswith(b"\n")  # if another has spoken since
        fresh = text[1:] if was_ended else label + text
        if not self._floor:
            write_lines(self.fd, fresh + b"\n" * (self._last != b"\n"))
            return
        with self._floor.taken(self._speaker, stays=self._last != b"\n") as speaker:
            if speaker == self._speaker:
                text = label * (before == b"\r" and data[:1] not in b"\r\n") + text
            else:
                text = b"\n" + fresh if speaker else fresh
            write_fully(self.fd, text)
