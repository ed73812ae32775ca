"""One of the job's processes on this rank, and how its end is told to the hub."""

import re
import signal
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rankguard_launcher.drivers.agent.delivery import Recipients
from rankguard_launcher.drivers.agent.output import Output
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Ended
from rankguard_launcher.model.symptoms import OVERDUE, is_caused_by_peer, is_timeout
from rankguard_launcher.system import guard, procfs
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.signals import SAME_SIGNAL_WAIT

# The end of torchrun's own traceback.
_ROOT_CAUSE = r"(?s)Root Cause \(first.*?rank +: (\d+) .*?exitcode +: (-?\d+) \(pid: (\d+)\)"
_WORDS_KEPT = 64
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


class LastWords(NamedTuple):
    """The failure of a Python process: the child, or one below it, which it may have outlived."""

    pid: int = 0
    code: int = 0
    how: str = ""  # if by an exception
    traceback: str = ""
    batch: str | None = None  # the failed batch behind it
    in_world: bool = False


class Child:
    def __init__(self, runtime: Runtime, role: str, report: Callable[[Ended], object]) -> None:
        self.role = role
        self.pid = 0
        self.output: Output | None = None  # unless the job is served
        self.is_built_in = False  # our own server
        self.status: int | None = None
        self.gone = False  # and so is the program behind it, if that was told to save
        self.ours = False  # we have begun to end it
        self.failure: Ended | None = None  # announced while it still ran
        self.gave_up = ""  # its last words, if they are of waiting for a peer in vain
        self.is_overdue = False  # by PyTorch's own record, a collective has outlasted its timeout
        self._last_words = deque([LastWords()], _WORDS_KEPT)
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
        process = procfs.find(self.pid) or procfs.find_child(self._runtime.children.pid, self.pid)
        return self.status is not None or not process or process.exiting

    @property
    def has_failed(self) -> bool:
        """By itself, and not for a peer's failure or a signal to the job."""
        end = self._end
        if not end or not end.code or end.by_peer or end.code == 128 + self._signum:
            return False
        return bool(not end.ours or self.failure or self._last_words[-1].pid == self.pid)

    def announce(
        self, code: int, how: str, detail: str = "", by_peer: bool = False, batch: str | None = None
    ) -> None:
        if not self.failure and self.status is None:
            end = Ended(self.role, code, how, detail or self.last_lines(), False, self.ours)
            end = end.replace(by_peer=by_peer or is_caused_by_peer(code, end.detail), batch=batch)
            self.failure = end if detail else self._with_last_words(end)
            self._report(self.failure)

    def hear(self, words: LastWords) -> None:
        self._last_words.append(words)
        self._note_symptoms(words.code, words.traceback)

    def announce_exit(self, status: int, for_memory: bool) -> None:
        """It has begun to exit with this status."""
        self.failure = self._describe(status, for_memory).replace(gone=False)
        self._report(self.failure)

    def exited(self, status: int, for_memory: bool, **of_world: bool) -> None:
        self.status = status
        self._end = self._describe(status, for_memory).replace(**of_world)
        if self._end.code - 128 in guard.ENDING and not (self.ours or self._signum):
            # Slurm may be signalling every process, and have come to this one before us.
            self._held_until = self._runtime.loop.now + SAME_SIGNAL_WAIT
            self._runtime.loop.later(SAME_SIGNAL_WAIT, self.check)
        self.check()

    def _describe(self, status: int, for_memory: bool) -> Ended:
        how = _how(status) + (": it ran out of memory" if for_memory else "")
        code = 128 - status if status < 0 else status
        words, output = self._words_behind(code), self.last_lines()
        end = Ended(self.role, code, how, words.traceback or output, ours=self.ours)
        if words.how and (words.pid == self.pid or words.in_world):
            end = end.replace(how=words.how)
        if inner := re.search(_ROOT_CAUSE, words.traceback):
            end = self._of_inner_rank(end, *map(int, inner.groups()))
        # NCCL's watchdog says that it has timed out long before it aborts.
        symptoms = end.detail
        if code == 128 + signal.SIGABRT:
            symptoms = self.last_lines(1000) + f"\n{OVERDUE}" * self.is_overdue
        self._note_symptoms(code, symptoms)
        end = end.replace(
            by_peer=is_caused_by_peer(code, end.detail),
            timed_out=code != 0 and is_timeout(symptoms),
        )
        if code and not words.traceback and not inner:
            end = self._with_last_words(end)
        return end.replace(batch=words.batch)

    def _note_symptoms(self, code: int, words: str) -> None:
        is_victim = code and (is_timeout(words) or is_caused_by_peer(code, words))
        self.gave_up = (words[-4000:] or "a broken pipe") if is_victim else ""

    def _with_last_words(self, end: Ended) -> Ended:
        """Of one that left no traceback."""
        if end.code - 128 in _CRASHES:
            from rankguard_launcher.drivers.agent import crash

            output = self.last_lines(1000)
            with self._runtime.loop.only_watching():
                if stack := crash.explain(output):
                    before = output.rpartition("Fatal Python error")[0] or stack
                    both = (
                        self.output.last_lines_of_both()
                        if self.output and self.output.is_native
                        else ""
                    )
                    printed = [one for one in both.split("\n") if one.startswith(text.FROM_STDOUT)]
                    stack = "\n".join([*printed[-2:], stack])
                    return end.replace(detail=stack, by_peer=is_caused_by_peer(end.code, before))
        if self.output and (self.output.is_native or end.code - 128 in _CRASHES):
            return end.replace(detail=self.output.last_lines_of_both())
        return end

    def _words_behind(self, code: int) -> LastWords:
        own = [words for words in self._last_words if words.pid == self.pid]
        words = own[-1] if own else self._last_words[-1]
        last_line = self.last_lines().rpartition("\n")[2]
        came_last = own or words.traceback.rstrip().endswith(last_line)
        return words if words.code == code and came_last else LastWords()

    def _of_inner_rank(self, end: Ended, rank: int, status: int, pid: int) -> Ended:
        words = next((words for words in self._last_words if words.pid == pid), LastWords())
        how = f"{words.how or _how(status)}, and torchrun {_how(end.code)}"
        return end.replace(how=how, detail=words.traceback, inner_rank=rank)

    def check(self) -> None:
        """Report the end, unless a program that was told to save still runs behind a wrapper."""
        for trap, program in list(self._entrusted):
            if not trap.is_alive():
                self._entrusted.remove((trap, program))
                program.send(self._signum)
        held = self._runtime.loop.now < self._held_until and not self._signum
        if self._end and not self.gone and (self.ours or not (held or self._saving())):
            self.gone = True
            self._report(self._end)

    def expect(self, signum: int) -> list[Process]:
        """A signal is to end the job. Returns those to which it must be passed on."""
        self._signum = signum
        recipients = Recipients(self._runtime.children.roots_of(self.pid), signum)
        self._entrusted = self._entrusted or recipients.entrusted
        self._signalled += recipients.handlers + [program for _, program in self._entrusted]
        self._runtime.notes.add(savers=[process.pid for process in self._signalled])
        return recipients.of_ending()

    def handlers(self, signum: int) -> list[Process]:
        """Those to which a signal that does not end the job is passed on."""
        return Recipients(self._runtime.children.roots_of(self.pid), signum).handlers

    def _saving(self) -> bool:
        return any(process.is_alive() for process in self._signalled)

    def last_lines(self, count: int = 10) -> str:
        return self.output.last_lines(count) if self.output else ""


def _how(status: int) -> str:
    return f"killed by {text.signal_name(-status)}" if status < 0 else f"exited with {status}"
