"""Ending a rank's processes: each gets TERM once it has nothing in flight, and KILL a grace later.

    at once       whatever still runs the job
    when done     a program in its exit handlers, with what stands above and below it
                  the leftovers of a command that has ended, while they are at work
    last          filters and cleaners, which have their work once the others are gone

Nothing is spared past the deadline.
"""

import signal
from collections.abc import Callable, Collection

from rankguard_launcher.system import inflight, shm
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

_GIVE_UP_AFTER = 0.5  # a process that KILL has not ended by then is stuck in the kernel
_QUICK, _PATIENT = 0.01, 0.1


class Ending:
    def __init__(
        self,
        runtime: Runtime,
        grace: float,
        deadline: float,
        doomed: Collection[Process],
        leaving: Callable[[], Collection[int]] = tuple,
        leftovers: inflight.Leftovers | None = None,
    ) -> None:
        """`doomed` run the job. `leaving` gives the pids that are on their way out just now."""
        self.on_spare: Callable[[], object] = lambda: None
        self.send_term: Callable[[Process], object] = lambda process: process.send(signal.SIGTERM)
        self.on_cut: Callable[[list[Process]], object] = lambda _: None
        self.on_empty: Callable[[list[Process]], object] = lambda _: None  # with what KILL left
        self._runtime, self._grace, self._deadline = runtime, grace, deadline
        self._leaving = leaving
        self._doomed = {process.key for process in doomed}
        self._started = self._last_kill = runtime.loop.now
        self._kill_at: dict[tuple[int, int], float] = {}
        self._spared: set[tuple[int, int]] = set()
        self._leftovers = leftovers or inflight.Leftovers(self._started, deadline)
        self._followers: inflight.Followers | None = None
        self._timer, self._is_over = Timer(), False

    def kill(self) -> None:
        now = self._runtime.loop.now
        self._grace, self._deadline, self._spared = 0, min(self._deadline, now), set()
        self._kill_at = {key: min(at, now) for key, at in self._kill_at.items()}
        self._last_kill = min(self._last_kill, now)
        self.look()

    def look(self) -> None:
        """A walk can miss a process whose parent is dying, so we walk until there is no child."""
        if self._is_over:
            return
        children, now = self._runtime.children, self._runtime.loop.now
        self._timer.cancel()
        everything = [] if children.are_gone else children.everything()
        spared = self._choose(everything, now)
        self._signal([process for process in everything if process.key not in spared], now)
        if children.are_gone or (not spared and now > self._last_kill + _GIVE_UP_AFTER):
            self._is_over = True
            self.on_empty([process for process in everything if process.state != "Z"])
            return
        if spared:
            self.on_spare()
        pause = _QUICK if now < self._started + 1 else _PATIENT
        self._timer = self._runtime.loop.later(pause, self.look)

    def _choose(self, everything: list[Process], now: float) -> set[tuple[int, int]]:
        before, self._spared = self._spared, set()
        if now < self._deadline:
            self._spared = {process.key for process in self._to_spare(everything, now)}
            # One look more: a shell between two of its commands seems to have nothing to do.
            return self._spared | (before & {process.key for process in everything})
        if cut := [process for process in everything if process.key in before]:
            self.on_cut(cut)
        return set()

    def _signal(self, processes: list[Process], now: float) -> None:
        told = {pid: at for (pid, _), at in self._kill_at.items()}
        for process in processes:
            if process.key in self._kill_at:
                pass
            elif process.parent in told:  # it is what its parent does about our TERM
                told[process.pid] = self._kill_at[process.key] = told[process.parent]
            else:
                self._kill_at[process.key] = self._last_kill = now + self._grace
                self.send_term(process)
                process.send(signal.SIGCONT)  # a stopped process handles nothing
            if self._kill_at[process.key] <= now:
                process.send(signal.SIGKILL)

    def _to_spare(self, everything: list[Process], now: float) -> list[Process]:
        by_pid = {process.pid: process for process in everything}
        leaving, followers, spared = set(self._leaving()), set(), set()
        for process in everything:  # parents come first
            parent = by_pid.get(process.parent)
            if process.key in self._kill_at or process.state == "Z":
                continue
            if process.parent in leaving:
                leaving.add(process.pid)
                self._doomed.discard(process.key)
            if process.pid in leaving:
                spared.add(process.pid)
            elif process.parent in followers or inflight.is_follower(process):
                followers.add(process.pid)
            elif process.key in self._doomed or (parent and parent.key in self._doomed):
                self._doomed.add(process.key)
            elif self._leftovers.is_at_work(process, now):
                spared.add(process.pid)
        if any(p.pid not in followers and p.state != "Z" for p in everything):
            spared |= followers | _ancestors(spared, by_pid)
        else:
            self._followers = self._followers or inflight.Followers(now, self._deadline)
            spared = {pid for pid in followers if self._followers.is_at_work(by_pid[pid], now)}
            spared |= _ancestors(spared, by_pid)
        return [p for p in everything if p.pid in spared and p.key not in self._kill_at]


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


def _ancestors(pids: set[int], by_pid: dict[int, Process]) -> set[int]:
    found = set()
    for pid in pids:
        while (pid := by_pid[pid].parent) in by_pid and pid not in found:
            found.add(pid)
    return found
