"""`--label`: a rank's number before each of its lines, on a stream that other ranks write too.

A line is held until it is whole. A bar, or a line too long to hold, goes out in pieces and stays
open. Whoever writes next ends it, and its rest then gets a label of its own.
"""

import _thread
import os
import re

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.writer import Writer, write_fully, write_lines

_LONGEST_HELD = 1 << 20
_REDRAW = re.compile(rb"\r(?=[^\r\n])")


class SharedStream:
    """One that several of an agent's ranks write straight to."""

    def __init__(self) -> None:
        self.lock = _thread.allocate_lock()
        self.open_line: Labelled | None = None  # whose it is


SHARED = {1: SharedStream(), 2: SharedStream()}


class Labelled(Writer):
    def __init__(self, loop: Loop, fd: int, label: str, shared: SharedStream | None) -> None:
        """Unless it is `shared`, a launcher merges the ranks' streams, so no line may stay open."""
        super().__init__(loop, fd)
        self._label, self._shared = os.fsencode(label), shared
        self._held = bytearray()
        self._last = b"\n"  # of the rank's bytes that have gone out

    def end(self) -> None:
        self.do(self._end_line)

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
        if not (shared := self._shared):
            write_lines(self.fd, fresh + b"\n" * (self._last != b"\n"))
            return
        with shared.lock:
            if shared.open_line is self:
                text = label * (before == b"\r" and data[:1] not in b"\r\n") + text
            else:
                text = b"\n" + fresh if shared.open_line else fresh
            write_fully(self.fd, text)
            shared.open_line = self if self._last != b"\n" else None
