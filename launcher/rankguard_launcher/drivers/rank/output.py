"""Where an --each command's output goes: as launchers have it, a rank cannot spoil another's.

a terminal               as it is, so that bars and colour work
standard error           through a tap, for its last lines
standard output          through the same tap if both go to one place, which keeps their order
a file that ranks share  through a tap, or `>/dev/stdout` in one rank would truncate it
a pipe that ranks share  opened anew, or one rank's O_NONBLOCK would be every rank's
"""

import contextlib
import os
import signal
import stat
from collections.abc import Callable

from rankguard_launcher.system import procfs
from rankguard_launcher.system.outlet import Outlet
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.tap import Tap


class Output:
    def __init__(self, runtime: Runtime, is_shared: bool) -> None:
        """Give the command `fds`, and then call `handed_over`."""
        self.fds: dict[int, int] = {}
        self._stderr = self._stdout = runtime.stderr
        self._errors = None if os.isatty(2) else Tap(runtime.loop, runtime.stderr)
        self._taps = [self._errors] if self._errors else []
        mode = os.fstat(1).st_mode
        if self._errors:
            self.fds[2] = self._errors.writing
        if self._errors and os.path.sameopenfile(1, 2):
            self.fds[1] = self._errors.writing
        else:
            self._stdout = Outlet(runtime.loop, 1)
            if is_shared and stat.S_ISREG(mode):
                self._taps.append(Tap(runtime.loop, self._stdout))
                self.fds[1] = self._taps[-1].writing
            elif is_shared and stat.S_ISFIFO(mode):
                with contextlib.suppress(OSError):  # it is another user's, or has no reader
                    self.fds[1] = os.open("/proc/self/fd/1", os.O_WRONLY | os.O_NONBLOCK)
                    os.set_blocking(self.fds[1], True)
        self.stdout = os.fstat(self.fds.get(1, 1))

    def handed_over(self) -> None:
        for fd in set(self.fds.values()):
            os.close(fd)

    def last_lines(self, count: int = 10) -> str:
        return self._errors.last_lines(count) if self._errors else ""

    def is_held_by(self, process: Process) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.stat(f"/proc/{process.pid}/fd/1"), self.stdout)
        return False

    def rescue(self, process: Process) -> None:
        """Before a TERM that will kill it. Open MPI's mpirun would have had C flush each line."""
        if not self.is_held_by(process) or procfs.is_python(process.pid):  # the hook sees to that
            return
        if not any(process.has(mask, signal.SIGTERM) for mask in ("SigCgt", "SigIgn")):
            from rankguard_launcher.system import stdio

            if unwritten := stdio.take_output(process):
                self._drain()
                self._stdout.write(unwritten)

    def flush(self, done: Callable[[], object]) -> None:
        """Once the command is gone."""
        self._drain()
        self._stdout.when_idle(lambda: self._stderr.when_idle(done))

    def _drain(self) -> None:
        for tap in self._taps:
            tap.drain()
