"""Counting a rank's output as progress: all of it, or the lines that match --progress-pattern."""

import re
from collections.abc import Callable
from functools import partial

from rankguard_launcher.drivers.agent.output import Output
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.observe.progress import patterns
from rankguard_launcher.system import procfs
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.procfs import Process

_LONGEST_LINE = 4096  # of a longer one, only the start is matched


class Lines:
    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        output: Output | None,
        family: Callable[[], list[Process]],
        send: Callable[[p.Message], object],
    ) -> None:
        self.count = 0
        self._family, self._send = family, send
        pattern = settings.progress_pattern
        self._pattern = re.compile(pattern) if pattern else None
        self._unended: dict[int, bytes] = {}
        self._writes: dict[tuple[int, int], int] = {}
        self._peeked = b""
        self._buffered: object = None
        taps = output.taps if output else {}
        for fd, tap in taps.items():
            tap.on_data = partial(self._hear, fd)
        self._sees_all = len(taps) == 2
        is_wanted = output and output.is_native and (pattern or settings.has_stall_timeout)
        self._peeker = Background(loop) if is_wanted else None
        if self._peeker:
            self._peeker.on_idle = self._count_peeked

    def look(self) -> None:
        """At what does not pass through us."""
        if self._peeker and not self._peeker.backlog:
            self._peeker.do(partial(self._peek, self._family()))
        if not self._sees_all:  # then any write will have to do
            before, self._writes = self._writes, {one.key: one.writes() for one in self._family()}
            self.count += sum(max(n - before.get(key, 0), 0) for key, n in self._writes.items())

    def _hear(self, fd: int, data: bytes) -> None:
        if not self._pattern:
            self.count += data.count(b"\n") or 1
            return
        *lines, rest = _split(self._unended.get(fd, b"") + data)
        self._unended[fd] = rest[:_LONGEST_LINE]
        self.count += len(self._matching(lines))

    def _matching(self, lines: list[bytes]) -> list[str]:
        texts = [line[:_LONGEST_LINE].decode(errors="replace") for line in lines if line]
        try:
            return patterns.matching(self._pattern, texts) if self._pattern and texts else texts
        except patterns.TooSlow:
            self._pattern = None
            warning = "--progress-pattern takes too long to match, so all output counts as progress"
            self._send(p.Warn("pattern", f"{warning}. Avoid nested repeats, such as (a+)+."))
            return texts

    def _peek(self, family: list[Process]) -> None:
        """On a thread. Into a pipe or a file, C writes what it has printed only every few KiB."""
        from rankguard_launcher.system import stdio

        programs = [process for process in family if process.name not in procfs.SHELLS]
        self._peeked = b"".join(map(stdio.peek, programs[:4]))

    def _count_peeked(self) -> None:
        buffered = self._matching(_split(self._peeked)[:-1]) if self._pattern else self._peeked
        self.count += bool(buffered) and buffered != self._buffered
        self._buffered = buffered


def _split(data: bytes) -> list[bytes]:
    return data.replace(b"\r", b"\n").split(b"\n")
