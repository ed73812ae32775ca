"""One of the job's processes on this rank, and how its end is told to the hub."""

import re
import signal
from collections.abc import Callable
from typing import NamedTuple

from rankguard_launcher import text
from rankguard_launcher.protocol import Ended
from rankguard_launcher.rank.delivery import Recipients
from rankguard_launcher.system import guard, procfs
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.tap import Tap

# What libraries say when a peer has died.
_ECHO = (
    r"(?i)connection (was )?(reset|closed|aborted) by|ConnectionResetError|Broken ?Pipe|"
    r"remote process exited|DistNetworkError|process_vm_(read|write)v|peer (has )?died"
)
SAME_SIGNAL_WAIT = 0.2


class LastWords(NamedTuple):
    """The latest failure of a Python process below a child, which may have outlived it."""

    code: int = 0
    traceback: str = ""
    batch: str | None = None  # the failed batch behind it


class Child:
    def __init__(self, runtime: Runtime, role: str, report: Callable[[Ended], object]) -> None:
        self.role = role
        self.pid = 0
        self.tap: Tap | None = None
        self.status: int | None = None
        self.gone = False  # and so is the program behind it, if that was told to save
        self.ours = False  # we have begun to end it
        self.failure: Ended | None = None  # announced while it still ran
        self.last_words = LastWords()
        self._runtime, self._report = runtime, report
        self._signalled: list[Process] = []
        self._entrusted: list[tuple[Process, Process]] = []
        self._signum = 0
        self._held_until = 0.0
        self._end: Ended | None = None

    @property
    def is_dying(self) -> bool:
        """Its sockets may be closed already, though its exit has yet to be reported."""
        if self.gone or self.failure:
            return False
        process = procfs.find(self.pid)
        return self.status is not None or bool(process and process.exiting)

    def announce(
        self, code: int, how: str, detail: str = "", echo: bool = False, batch: str | None = None
    ) -> None:
        if not self.failure and self.status is None:
            end = Ended(self.role, code, how, detail or self.output(), False, self.ours)
            self.failure = end._replace(echo=echo or _is_echo(end), batch=batch)
            self._report(self.failure)

    def exited(self, status: int, for_memory: bool, unfinalized: bool) -> None:
        self.status = status
        how = f"killed by {text.signal_name(-status)}" if status < 0 else f"exited with {status}"
        if for_memory:
            how += ": out of memory, by its cgroup's count"
        code = 128 - status if status < 0 else status
        output, words = self.output(), self.last_words
        came_last = not self.tap or words.traceback.rstrip().endswith(output.rpartition("\n")[2])
        words = words if words.code == code and came_last else LastWords()
        end = Ended(self.role, code, how, words.traceback or output, ours=self.ours)
        self._end = end._replace(echo=_is_echo(end), batch=words.batch, unfinalized=unfinalized)
        if code - 128 in guard.ENDING and not (self.ours or self._signum):
            # Slurm may be signalling every process, and have come to this one before us.
            self._held_until = self._runtime.loop.now + SAME_SIGNAL_WAIT
            self._runtime.loop.later(SAME_SIGNAL_WAIT, self.check)
        self.check()

    def check(self) -> None:
        """Report the end, unless a program that was told to save still runs behind a wrapper."""
        for trap, program in list(self._entrusted):
            if not _is_alive(trap):
                self._entrusted.remove((trap, program))
                program.send(self._signum)
        held = self._runtime.loop.now < self._held_until and not self._signum
        if self._end and not self.gone and (self.ours or not (held or self._saving())):
            self.gone = True
            self._report(self._end)

    def deliver(self, signum: int, spared: set[int]) -> None:
        """Pass on a signal that ends the job. `spared` have had it from somebody else."""
        self._signum = signum
        recipients = Recipients(self._roots(), signum)
        self._entrusted = recipients.entrusted
        self._signalled = recipients.handlers + [program for _, program in self._entrusted]
        for process in recipients.of_ending():
            if process.pid not in spared:
                process.send(signum, signal.SIGCONT)
        self.check()

    def relay(self, signum: int) -> bool:
        """Pass on a notice to those that handle it. True if there were any."""
        recipients = Recipients(self._roots(), signum)
        for process in recipients.handlers:
            process.send(signum)
        return bool(recipients.handlers)

    def _saving(self) -> bool:
        return any(map(_is_alive, self._signalled))

    def _roots(self) -> list[Process]:
        return [root for root in procfs.own_children() if self.pid in (root.pid, root.group)]

    def output(self) -> str:
        return self.tap.last_lines() if self.tap else ""


def _is_alive(process: Process) -> bool:
    now = process.refreshed()
    return bool(now and (now.state != "Z" or len(procfs.entries(now.pid, "task")) > 1))


def _is_echo(end: Ended) -> bool:
    if end.code in (0, 128 + signal.SIGKILL):
        return False
    return end.code == 128 + signal.SIGPIPE or bool(re.search(_ECHO, end.detail[-2000:]))
