"""Ending a rank's processes: each gets TERM once it has nothing in flight, and KILL a grace later.

    at once       whatever still runs the job
    when done     a program in its exit handlers, with what stands above and below it
                  the leftovers of a command that has ended, while they are at work
    last          filters and cleaners, which have their work once the others are gone

Only a save that is still being written is spared past the deadline, or past the grace.
A script must not see its command end, or it would run the next one. So parents go first.
"""

import signal
from collections.abc import Callable, Collection

from rankguard_launcher.system import inflight, shm
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.saves import Saves

_GIVE_UP_AFTER = 0.5  # a process that KILL has not ended by then is stuck in the kernel
_QUICK, _PATIENT = 0.01, 0.1
_Key = tuple[int, int]


class Ending:
    def __init__(
        self,
        runtime: Runtime,
        grace: float,
        deadline: float,
        running: list[Process],
        leaving: Callable[[], Collection[int]] = tuple,
        leftovers: inflight.Leftovers | None = None,
        saves: Saves | None = None,
    ) -> None:
        """`running` run the job. `leaving` gives the pids that are on their way out just now.

        Without `leftovers`, no other process is taken to be at work.
        """
        self.on_spare: Callable[[], object] = lambda: None
        self.send_term: Callable[[Process], object] = lambda process: process.send(signal.SIGTERM)
        self.on_empty: Callable[[list[Process]], object] = lambda _: None  # with what KILL left
        self.strays: list[Process] = []  # those that we ended, and that did not run the job
        self.cut: list[Process] = []  # those that were still at work at the deadline
        self._runtime, self._grace, self._deadline = runtime, grace, deadline
        self._leaving, self._leftovers = leaving, leftovers
        self._running = {process.key for process in running}
        self._filters = inflight.filters_among(running)
        self._started = self._last_kill = now = runtime.loop.now
        self._saves = saves or Saves(now, until=now)
        self._kill_at: dict[_Key, float] = {}
        self._spared: set[_Key] = set()
        self._held: set[_Key] = set()  # strays whose parent outlives its TERM
        self._followers: inflight.Followers | None = None
        self._timer, self._is_over = Timer(), False

    def kill(self) -> None:
        self._deadline, self._spared = min(self._deadline, self._runtime.loop.now), set()
        self.hasten(0)

    def hasten(self, grace: float) -> None:
        """From now on this is the grace, and no save prolongs it."""
        now = self._runtime.loop.now
        self._grace, self._saves.until = min(self._grace, grace), now
        self._kill_at = {key: min(at, now + grace) for key, at in self._kill_at.items()}
        self._last_kill = min(self._last_kill, now + grace)
        self.look()

    def kill_those_that_had_term(self) -> None:
        """They are stuck, unless they are writing a save."""
        now = self._runtime.loop.now
        self._kill_at = {key: min(at, now) for key, at in self._kill_at.items()}

    def look(self) -> None:
        """A walk can miss a process whose parent is dying, so we walk until there is no child."""
        if self._is_over:
            return
        children, now = self._runtime.children, self._runtime.loop.now
        self._timer.cancel()
        everything = [] if children.are_gone else children.everything()
        leaving = self._follow(everything)
        savers = [one for one in everything if one.key in self._running or one.pid in leaving]
        self._saves.look(savers, leaving, now)
        is_saving = bool(savers) and self._saves.go_on(now)
        spared = self._choose(everything, leaving, now, is_saving)
        ending = [process for process in everything if process.key not in spared]
        self._terminate(ending, now)
        if is_saving:
            self._last_kill = max(self._last_kill, now)
        for process in () if is_saving else ending:
            if self._kill_at[process.key] <= now:
                process.send(signal.SIGKILL)
        if children.are_gone or (not spared and now > self._last_kill + _GIVE_UP_AFTER):
            self._is_over = True
            self.on_empty([process for process in everything if process.state != "Z"])
            return
        if spared or is_saving:
            self.on_spare()
        pause = _QUICK if now < self._started + 1 else _PATIENT
        self._timer = self._runtime.loop.later(pause, self.look)

    def _follow(self, everything: list[Process]) -> set[int]:
        """A new process takes after its parent. Returns the pids that are on their way out."""
        keys, leaving = {process.pid: process.key for process in everything}, set(self._leaving())
        for process in everything:  # parents come first
            if process.parent in leaving:
                leaving.add(process.pid)
                self._running.discard(process.key)
            elif keys.get(process.parent) in self._running:
                self._running.add(process.key)
        return leaving

    def _choose(
        self, everything: list[Process], leaving: set[int], now: float, is_saving: bool
    ) -> set[_Key]:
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
            self._followers = last = self._followers or inflight.Followers(now, self._deadline)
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
                is_filter = inflight.reads_a_pipe(process)
            is_own = is_filter or inflight.is_cleaner(process)
            if process.pid not in leaving and (process.parent in found or is_own):
                found.add(process.pid)
        return found

    def _works(self, process: Process, leaving: set[int], now: float) -> bool:
        if process.pid in leaving or process.key in self._running:
            return process.pid in leaving
        return bool(self._leftovers and self._leftovers.is_at_work(process, now))

    def _terminate(self, processes: list[Process], now: float) -> None:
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
        for process in fresh:  # or one might see the end of its input before its own TERM
            if process.key not in self._running or process.is_shell():
                process.send(signal.SIGSTOP)
        for process in fresh:
            self.send_term(process)
        for process in fresh:
            process.send(signal.SIGCONT)  # a stopped process handles nothing

    def _holds_back(self, parent: Process) -> bool:
        """A stray that outlives its TERM would take its child's death for the end of a command."""
        if parent.key in self._running:
            return False
        masks = ("SigCgt", "SigIgn")
        return parent.key in self._held or any(parent.has(mask, signal.SIGTERM) for mask in masks)


def sweep(
    runtime: Runtime, is_whole: bool, grace: float, done: Callable[[list[str]], object]
) -> None:
    """End all that is left of a launch. `done` gets what KILL did not end."""

    def swept(left: list[Process]) -> None:
        shm.remove_once_free(files, cut_short=not is_whole)
        done(list(map(str, left)))

    children = runtime.children
    processes = children.everything()
    files = shm.files_of(processes)
    ending = Ending(runtime, grace, runtime.loop.now, processes)
    ending.on_empty, children.after_reaping = swept, ending.look
    children.reap()


def _with_relatives(pids: set[int], everything: list[Process]) -> set[int]:
    """With their ancestors, and with the children of all of those."""
    parents, found = {process.pid: process.parent for process in everything}, set(pids)
    for pid in pids:
        while (pid := parents[pid]) in parents and pid not in found:
            found.add(pid)
    for process in everything:  # parents come first
        if process.parent in found:
            found.add(process.pid)
    return found
