"""Which of a command's processes should get a signal that came from outside.

It must reach the program behind a wrapper script, once, and spare what the program needs while it
saves: its data loaders, and a `tee` that takes its output.
"""

import signal

from rankguard_launcher.system import procfs
from rankguard_launcher.system.procfs import Process


class Recipients:
    def __init__(self, roots: list[Process], signum: int) -> None:
        self.handlers: list[Process] = []  # the topmost programs that handle it, and traps
        self.wrappers: list[Process] = []  # what stands above them, and would die of it
        self.entrusted: list[tuple[Process, Process]] = []  # a trap, and what it may forward to
        self._signum = signum
        self._children = procfs.children_finder()
        self._programs = 0
        self._others: list[Process] = []
        for root in roots:
            self._search(root, None)

    def of_ending(self) -> list[Process]:
        """If no program will save, all may as well end now."""
        return self.handlers + self.wrappers + ([] if self._programs else self._others)

    def _search(self, process: Process, trap: Process | None) -> bool:
        """True if this process or one below it handles the signal."""
        handles = process.has("SigCgt", self._signum)
        if handles and not process.is_shell():
            self._programs += 1
            # A script runs its trap at once only while it waits for a background job, and those
            # are the children that ignore QUIT. Such a trap is there to pass the signal on.
            if trap and process.has("SigIgn", signal.SIGQUIT):
                self.entrusted.append((trap, process))
            else:
                self.handlers.append(process)
            return True
        trap = process if handles else None
        below = [self._search(child, trap) for child in self._children(process.pid)]
        kind = self.handlers if handles else self.wrappers if any(below) else self._others
        kind.append(process)
        return handles or any(below)
