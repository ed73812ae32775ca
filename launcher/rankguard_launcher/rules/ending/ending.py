"""Ending a rank's processes: each gets TERM once it has nothing in flight, and KILL a grace later.

    at once       whatever still runs the job
    when done     a program in its exit handlers, with what stands above and below it
                  the leftovers of a command that has ended, while they are at work (leftovers.py)
    last          filters and cleaners, which have their work once the others are gone

Only a save that is still being written is spared past the deadline, or past the grace.
A script must not see its command end, or it would run the next one. So parents go first.
"""

import signal
from collections.abc import Collection, Sequence

from rankguard_launcher.rules.ending.leftovers import AfterFailure, Followers
from rankguard_launcher.rules.ending.process import Key, Process
from rankguard_launcher.rules.ending.saves import Saves

DEATH_WAIT = 60.0  # for the kernel to free a killed process. Pinned GPU memory has taken 26 s
_GIVE_UP_AFTER = 0.5  # on a process that our KILL has not even reached, such as another user's
_QUICK, _PATIENT = 0.01, 0.1
Signals = list[tuple[Process, int]]  # in the order in which they are to be sent


class Ending:
    def __init__(
        self,
        now: float,
        grace: float,
        deadline: float,
        running: Sequence[Process],
        leftovers: AfterFailure | None = None,
        saves: Saves | None = None,
        ranks_input: str = "",
    ) -> None:
        """`running` run the job. Without `leftovers`, no other process is taken to be at work."""
        self.strays: list[Process] = []  # those that we ended, and that did not run the job
        self.cut: list[Process] = []  # those that were still at work at the deadline
        self.spares_some = self.gives_up = False  # as of the latest look
        self.dying: list[Process] = []  # likewise: they are past their KILL, and have yet to go
        self.death_wait = DEATH_WAIT
        self.pause = _QUICK  # until the next
        self.saves = saves or Saves(now, until=now)
        self._grace, self._deadline, self._leftovers = grace, deadline, leftovers
        self._running, self._ranks_input = {process.key for process in running}, ranks_input
        self._filters = self._filters_among(running)
        self._started = self._last_kill = now
        self._kill_at: dict[Key, float] = {}
        self._spared: set[Key] = set()
        self._held: set[Key] = set()  # strays whose parent outlives its TERM
        self._followers: Followers | None = None

    def kill(self, now: float) -> None:
        self.shorten_grace(now, 0)

    def shorten_grace(self, now: float, grace: float) -> None:
        """From now on this is the grace. Nothing is spared, and no save prolongs it."""
        self._deadline, self._spared = min(self._deadline, now), set()
        self._grace, self.saves.until = min(self._grace, grace), now
        self._kill_at = {key: min(at, now + grace) for key, at in self._kill_at.items()}
        self._last_kill = min(self._last_kill, now + grace)

    def kill_those_that_had_term(self, now: float) -> None:
        """They are stuck, unless they are writing a save."""
        self._kill_at = {key: min(at, now) for key, at in self._kill_at.items()}

    def look(self, now: float, everything: Sequence[Process], leaving: Collection[int]) -> Signals:
        """Parents come first in `everything`. `leaving` has the pids of those on their way out."""
        leaving = self._follow(everything, set(leaving))
        savers = [one for one in everything if one.key in self._running or one.pid in leaving]
        self.saves.look(savers, leaving, now)
        is_saving = bool(savers) and self.saves.go_on(now)
        spared = self._choose(everything, leaving, now, is_saving)
        ending = [process for process in everything if process.key not in spared]
        signals = self._terminate(ending, now)
        if is_saving:
            self._last_kill = max(self._last_kill, now)
        else:
            signals += [(one, signal.SIGKILL) for one in ending if self._kill_at[one.key] <= now]
        since_kill = 0 if spared else now - self._last_kill
        overdue = everything if since_kill > _PATIENT else ()
        self.dying = [process for process in overdue if process.state != "Z" and process.exiting]
        self.spares_some = bool(spared or is_saving)
        self.gives_up = since_kill > max(_GIVE_UP_AFTER, self.death_wait if self.dying else 0)
        self.pause = _QUICK if now < self._started + 1 else _PATIENT
        return signals

    def _reads_a_pipe(self, process: Process) -> bool:
        return process.input_pipe() not in ("", self._ranks_input)

    def _filters_among(self, processes: Sequence[Process]) -> set[Key]:
        """Those that another of them writes to. A here-document is a pipe too, with no writer."""
        readers = list(filter(self._reads_a_pipe, processes))
        written = {name for one in (processes if readers else ()) for name in one.outputs()}
        return {reader.key for reader in readers if reader.input_pipe() in written}

    def _follow(self, everything: Sequence[Process], leaving: set[int]) -> set[int]:
        """A new process takes after its parent. Returns the pids that are on their way out."""
        keys = {process.pid: process.key for process in everything}
        for process in everything:  # parents come first
            if process.parent in leaving:
                leaving.add(process.pid)
                self._running.discard(process.key)
            elif keys.get(process.parent) in self._running:
                self._running.add(process.key)
        return leaving

    def _choose(
        self, everything: Sequence[Process], leaving: set[int], now: float, is_saving: bool
    ) -> set[Key]:
        before, self._spared = self._spared, set()
        if now >= self._deadline and not is_saving:
            self.cut += [process for process in everything if process.key in before]
            return set()
        alive = [p for p in everything if p.key not in self._kill_at and p.state != "Z"]
        followers = self._followers_among(alive, leaving)
        working = {p.pid for p in alive if p.pid not in followers and self._works(p, leaving, now)}
        if others := [p for p in everything if p.pid not in followers and p.state != "Z"]:
            spared = _with_relatives(working, everything)
            # One look more: a shell between two of its commands seems to have nothing to do.
            lingering = {p.pid for p in others if p.key in before}
            is_ending = any(p.pid not in spared | lingering for p in others)
            scripts = {p.pid for p in alive if is_ending and p.pid in followers and p.is_shell()}
            spared |= followers - scripts
        else:
            self._followers = last = self._followers or Followers(now, self._deadline)
            working = {p.pid for p in alive if last.is_at_work(p, now)}
            spared, lingering = (
                _with_relatives(working, everything),
                {p.pid for p in alive if p.key in before},
            )
        self._spared = {process.key for process in alive if process.pid in spared}
        return self._spared | {process.key for process in alive if process.pid in lingering}

    def _followers_among(self, alive: list[Process], leaving: set[int]) -> set[int]:
        found = set()
        for process in alive:
            is_filter = process.key in self._filters
            if process.key not in self._running:  # the writer of its input has ended already
                is_filter = self._reads_a_pipe(process)
            is_own = is_filter or process.is_cleaner()
            if process.pid not in leaving and (process.parent in found or is_own):
                found.add(process.pid)
        return found

    def _works(self, process: Process, leaving: set[int], now: float) -> bool:
        if process.pid in leaving or process.key in self._running:
            return process.pid in leaving
        return bool(self._leftovers and self._leftovers.is_at_work(process, now))

    def _terminate(self, processes: list[Process], now: float) -> Signals:
        by_pid = {process.pid: process for process in processes}
        told_before, fresh = set(self._kill_at), []
        for process in processes:
            parent = by_pid.get(process.parent)
            if process.key in self._held and not (parent and self._holds_back(parent)):
                self._held.remove(process.key)
                self._kill_at[process.key] = min(self._kill_at[process.key], now + self._grace)
                fresh.append(process)
            elif process.key in self._kill_at:
                pass
            elif parent and parent.key in told_before:  # it is what its parent does about our TERM
                self._kill_at[process.key] = self._kill_at[parent.key]
            else:
                self._kill_at[process.key] = self._last_kill = now + self._grace
                if process.key not in self._running and not process.exiting:
                    self.strays.append(process)
                if parent and self._holds_back(parent):
                    self._held.add(process.key)
                else:
                    fresh.append(process)
        # These are stopped first, or one might see the end of its input before its own TERM.
        signals: Signals = [
            (one, signal.SIGSTOP) for one in fresh if one.key not in self._running or one.is_shell()
        ]
        return signals + [(one, each) for each in (signal.SIGTERM, signal.SIGCONT) for one in fresh]

    def _holds_back(self, parent: Process) -> bool:
        """A stray that outlives its TERM would take its child's death for the end of a command."""
        if parent.key in self._running:
            return False
        return parent.key in self._held or parent.survives_term()


def _with_relatives(pids: set[int], everything: Sequence[Process]) -> set[int]:
    """With their ancestors, and with the children of all of those."""
    parents, found = {process.pid: process.parent for process in everything}, set(pids)
    for pid in pids:
        while (pid := parents[pid]) in parents and pid not in found:
            found.add(pid)
    for process in everything:  # parents come first
        if process.parent in found:
            found.add(process.pid)
    return found
