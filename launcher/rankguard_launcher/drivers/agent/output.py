"""Where a rank's output goes: as launchers have it, a rank cannot spoil another's.

A stream is left as it is unless one of these needs it to pass through a tap:

    a flag that reads all output   both streams; a terminal's tap is a terminal too
    the last lines of a failure    a pipe: standard error, or a native program's standard output
    a stall timeout                both streams, to see exactly when there is some
    one place for both streams     standard output takes the same tap, which keeps their order
    a file that ranks share        or `>/dev/stdout` in one rank would truncate it
    a device that ranks share      since launchers give ranks a pipe, and Fortran can tell

A pipe that ranks share is opened anew, or one rank's O_NONBLOCK would be every rank's.
"""

import contextlib
import os
import signal
import stat
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import procfs
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.tap import Tap, last_lines
from rankguard_launcher.system.writer import Writer

_DISK_WAIT = 10.0
_KEPT = 1 << 16  # bytes at the end of a stream, in which we look for last lines
_SUFFIXES = {1: "out", 2: "err"}
_NAMES = {1: "standard output", 2: "standard error"}


class Route(NamedTuple):
    """What rankguard-torchrun's flags say of one stream."""

    is_shown: bool = True
    file: str = ""
    label: str = ""
    excerpts: str = ""  # a file for the lines that hold one of the words
    words: Sequence[str] = ()


class Streams(NamedTuple):
    """What the hub has said of this rank's output."""

    are_shared: bool  # ranks write straight to the streams of the rankguard in front
    log_folder: str | None
    routes: dict[int, Route] = dict.fromkeys((1, 2), Route())


class Output:
    def __init__(
        self,
        runtime: Parent,
        settings: Settings,
        place: Place,
        streams: Streams,
        is_native: bool,
        send: Callable[[p.Message], object],
    ) -> None:
        """Give each command `fds`, and then call `handed_over`."""
        self.fds: dict[int, int] = {}
        self.taps: dict[int, Tap] = {}
        shown = [fd for fd in (1, 2) if settings.shows(place.rank) and streams.routes[fd].is_shown]
        self.is_native, self.is_hidden = is_native, 2 not in shown
        self._runtime, self._settings, self._place, self._send = runtime, settings, place, send
        self._own = runtime.streams
        self._are_one = os.path.sameopenfile(self._own[1], self._own[2])
        self._consoles = self._open_consoles(streams)
        self._writers: dict[int, list[Writer]] = {1: [], 2: []}
        self._is_revealed = False
        for fd in (2, 1):
            self._writers[fd] += [self._consoles[fd]] if fd in shown else []
            self._writers[fd] += self._logs(streams, fd)
            self._connect(fd, streams)
        self.stdout = os.fstat(self.fds.get(1, self._own[1]))
        self._sizes = {fd: os.fstat(self._own[fd]).st_size for fd in (1, 2)}  # before this attempt
        # The streams whose end a launcher or a reader waits for, as /proc names them.
        self.awaited = {
            os.readlink(f"/proc/self/fd/{self.fds.get(fd, self._own[fd])}")
            for fd in (1, 2)
            if streams.are_shared or _has_reader(self._own[fd], place)
        }
        for fd, console in self._consoles.items():
            console.on_error = partial(self._fail, _NAMES[fd])

    def handed_over(self) -> None:
        for fd in set(self.fds.values()):
            os.close(fd)
        self.fds = {}

    def last_lines(self, count: int = 10) -> str:
        """Of standard error."""
        return last_lines(self._tail(2), count)

    def last_lines_of_both(self) -> str:
        is_apart = self.taps.get(1) is not self.taps.get(2) if self.taps else not self._are_one
        printed = last_lines(self._tail(1)).splitlines() if is_apart else []
        return "\n".join(
            [*(text.FROM_STDOUT + line for line in printed), self.last_lines()]
        ).strip()

    def reveal(self) -> None:
        """The rank has failed, so its last lines appear even if --show-ranks leaves it out."""
        if self.is_hidden and not self._is_revealed:
            self._is_revealed = True
            if lines := self.last_lines_of_both():
                indented = "".join(f"\n  {line}" for line in lines.split("\n"))
                self._runtime.say(f"the last lines of rank {self._place.rank}:{indented}")

    def is_held_by(self, process: Process) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(f"/proc/{process.pid}/fd/1"), self.stdout)
        return False

    def rescue(self, process: Process) -> None:
        """Before a TERM that will kill it. Open MPI's mpirun would have had C flush each line."""
        if not self.is_held_by(process) or procfs.is_python(process.pid):  # the hook sees to that
            return
        survives = any(process.has(mask, signal.SIGTERM) for mask in ("SigCgt", "SigIgn", "SigBlk"))
        if not survives and "sigtimedwait" not in procfs.read(process.pid, "wchan"):
            from rankguard_launcher.system import stdio

            if unwritten := stdio.take_output(process):
                self._drain()
                for writer in self._writers[1]:
                    writer.write(unwritten)

    def flush(self, done: Callable[[], object]) -> None:
        """Once the commands are gone."""

        def await_next() -> None:
            writers.pop().when_idle(await_next) if writers else done()

        self._drain()
        writers = [self._runtime.stderr, *self._writers[2], *self._writers[1]]
        for writer in writers:
            writer.end()
        await_next()

    def close(self) -> None:
        for tap in self.taps.values():
            tap.close()
        for writer in {*self._writers[1], *self._writers[2], *self._consoles.values()}:
            writer.close()

    def _open_consoles(self, streams: Streams) -> dict[int, Writer]:
        loop, place = self._runtime.loop, self._place
        ours = f"[{place.rank}] " if self._settings.label else ""
        labels = {
            fd: label for fd, route in streams.routes.items() if (label := route.label or ours)
        }
        plain = {1: Writer(loop, self._own[1]), 2: self._runtime.stderr}
        if not labels:
            return plain
        from rankguard_launcher.system.labels import SHARED, Labelled

        is_direct = streams.are_shared or place.size == 1
        shared = {1: SHARED[1], 2: SHARED[1 if self._are_one else 2]} if is_direct else {}
        return plain | {
            fd: Labelled(loop, self._own[fd], label, shared.get(fd)) for fd, label in labels.items()
        }

    def _logs(self, streams: Streams, fd: int) -> list[Writer]:
        route, folder = streams.routes[fd], streams.log_folder
        ours = folder and os.path.join(folder, f"rank-{self._place.rank}.{_SUFFIXES[fd]}")
        if not (paths := list(filter(None, (ours, route.file)))):
            return []
        from rankguard_launcher.system.logfile import Excerpts, LogFile

        def warn(words: str) -> None:
            self._send(p.Warn("log", words))

        loop, patience = self._runtime.loop, min(_DISK_WAIT, self._settings.stop_timeout / 4)
        logs: list[Writer] = [LogFile(loop, path, patience, warn) for path in paths]
        if route.file and not route.is_shown:  # there is no other copy
            logs[-1].on_error = partial(self._fail, f"{_NAMES[fd]} to {route.file}")
        if route.words:
            excerpts = Excerpts(loop, route.excerpts, patience, warn)
            logs.append(excerpts.select(route.label, route.words))
        return logs

    def _connect(self, fd: int, streams: Streams) -> None:
        own = self._own[fd]
        mode = os.fstat(own).st_mode
        are_alike = not streams.log_folder and streams.routes[1] == streams.routes[2]
        if fd == 1 and 2 in self.taps and self._are_one and are_alike:
            self.taps[1], self._writers[1] = self.taps[2], self._writers[2]
        elif self._needs_tap(fd, mode, streams.are_shared):
            self.taps[fd] = tap = Tap(self._runtime.loop, self._writers[fd], like=own)
            sink = own if self._consoles[fd] in self._writers[fd] else self._runtime.null
            tap.on_release = self._runtime.keep("output", tap.reading, sink)  # or: SIGPIPE
        elif fd == 1 and streams.are_shared and stat.S_ISFIFO(mode):
            with contextlib.suppress(OSError):  # it is another user's, or has no reader
                self.fds[1] = os.open(f"/proc/self/fd/{own}", os.O_WRONLY | os.O_NONBLOCK)
                os.set_blocking(self.fds[1], True)
        if fd in self.taps:
            self.fds[fd] = self.taps[fd].writing

    def _needs_tap(self, fd: int, mode: int, is_shared: bool) -> bool:
        if self._settings.reads_output:
            return True
        is_watched = self._settings.has_stall_timeout
        is_wanted = self.is_native or is_watched
        if os.isatty(self._own[fd]):  # Open MPI's is nobody's screen
            return fd == 1 and is_wanted and self._place.launcher == "openmpi" and not is_shared
        if stat.S_ISREG(mode) or stat.S_ISCHR(mode):
            return is_shared or (fd == 2 and is_watched)
        may_change = stat.S_ISFIFO(mode) or not self._settings.is_passive
        return is_watched or (may_change and (fd == 2 or is_wanted))

    def _tail(self, fd: int) -> bytes:
        if fd in self.taps:
            return self.taps[fd].tail()
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.fstat(self._own[fd])).st_mode):  # this rank's own file
                start = max(self._sizes[fd], status.st_size - _KEPT)
                with open(f"/proc/self/fd/{self._own[fd]}", "rb", buffering=0) as file:
                    lines = os.pread(file.fileno(), _KEPT, start).splitlines(keepends=True)
                return b"".join(line for line in lines if not line.startswith(b"rankguard: "))
        return b""

    def _fail(self, stream: str, error: OSError) -> None:
        message = f"cannot write the job's {stream}: {error.strerror}"
        self._send(p.Failed(v.OUTPUT_FAILED, 1, message, "", "Some of its output is lost."))

    def _drain(self) -> None:
        for tap in self.taps.values():
            tap.drain()


def _has_reader(fd: int, place: Place) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or bool(place.launcher and os.isatty(fd))
