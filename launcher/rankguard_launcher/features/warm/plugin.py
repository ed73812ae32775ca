"""--warm: when this rank gets a standby, and whether the standby becomes the next rank.

A standby is its thin parent's child, in a process group that is set aside from the attempt. It
cannot be a fork of the live rank, which has threads and a GPU.

No process can unload a library. So if an import does something unsafe, the standby is killed, and
every later standby stops before that import.
"""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from rankguard_launcher.drivers.agent.plugin import Command, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.features.warm import streams
from rankguard_launcher.features.warm.standby import VARIABLE, Standby, Surroundings
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import background, cgroup, cpython, procfs, programs
from rankguard_launcher.system.parent_link import Parent

_LOOK_EVERY = 0.5
_LARGEST_GUESS = 1 << 30  # of a standby's memory
_EXIT_WAIT = 1.0
_EXTRAS = -1  # the number of the import of PyTorch's lazy modules
_NOT_PYTHON = "the command does not start Python 3.10 or later directly"


class Warm(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        self._standbys = rank.kept.setdefault(__name__, _Standbys(rank.parent))
        self._standbys.rank, rank.launch = rank, self._standbys.spawn
        rank.hook.on_loading = self._standbys.learn

    async def finish(self) -> None:
        await self._standbys.end()


class _Standbys:
    """It lasts for all the attempts of one launch."""

    rank: Processes  # of the current one

    def __init__(self, parent: Parent) -> None:
        self._runtime = parent
        self._stop_before = 0  # the number of an import, if one is unfit
        self._extras: list[str] = []  # what the live rank has said of PyTorch's lazy modules
        self._refuses_extras = False
        self._cut_because = ""  # why standbys leave something out
        self._was_stale = ""  # why a standby last had to start again
        self._obstacle = ""  # to having any standby
        self._standby: Standby | None = None
        self._groups: set[int] = set()  # of tracers, and of standbys that never became the rank
        self._is_starting = False  # a standby
        self._is_first, self._is_python = True, False

    async def spawn(self, command: Command, on_exit: Callable[[int], object]) -> int:
        """The rank's command, from the standby if there is one."""
        parent, argv = self._runtime, command.argv
        await parent.loop.until(lambda: not self._is_starting)
        parent.children.reap()
        command.environ[VARIABLE], fds = "live", dict(enumerate(parent.streams)) | command.fds
        kinds = [streams.kind_of(fds[number]) for number in range(3)]
        self._surroundings = Surroundings(argv, command.environ, kinds, command.cpus)
        why = await self._why_cold()
        if self._standby and not why:
            standby, self._standby = self._standby, None
            standby.become_rank(command.environ, fds, on_exit)
            self._groups.remove(standby.pid)
            self._pid, why = standby.pid, self._cut_because or standby.remark
        else:
            self._kill()
            self._pid = await self.rank.launch_afresh(command, on_exit)
        if why and not self._is_first:
            self.rank.send(p.ColdStart(why))
        if self._is_first and not os.path.basename(_interpreter(argv)).startswith("python"):
            self._give_up(_NOT_PYTHON)
        self._is_first = False
        parent.loop.start(self._keep_a_standby(self.rank, self._pid))
        return self._pid

    def learn(self, pid: int, message: list[Any]) -> None:
        match message:
            case ["began", words] if not self._is_python:
                self._is_python = _is_itself(self._surroundings.argv, words.split("\0"), pid)
            case ["loaded", *facts] if not self._extras:
                self._extras = facts
                self._send_extras()
            case ["cold", why, step]:
                self.rank.send(p.ColdStart(why))
                if step and why == self._was_stale:  # such as a checkpoint, which will change again
                    self._cut(step, why)
                self._was_stale = why

    async def end(self) -> None:
        self._obstacle = "the job is over"
        await self._runtime.loop.until(lambda: not self._is_starting, _EXIT_WAIT)
        self._kill()
        family = self._runtime.children.family
        await self._runtime.loop.until(lambda: not any(map(family, self._groups)), _EXIT_WAIT)

    async def _why_cold(self) -> str:
        if self._standby:
            await self._standby.halt()
        if not (standby := self._standby):
            too_soon = self._cut_because or "the last attempt ended before a standby had started"
            return self._obstacle or (too_soon if self._is_python else _NOT_PYTHON)
        if not standby.is_alive:
            return "its standby had died"
        if not standby.is_held:
            return "its standby was still loading"
        difference = standby.surroundings.difference(self._surroundings)
        return difference and f"{difference} has changed since its standby started"

    async def _keep_a_standby(self, rank: Processes, pid: int) -> None:
        """A standby starts after the live rank's imports, which may make the caches it needs."""

        def is_wanted() -> bool:
            return not self._obstacle and rank is self.rank and rank.parent.children.awaits(pid)

        attempt = rank.job["attempt"]
        while attempt <= rank.settings.max_restarts and is_wanted():
            await rank.loop.sleep(_LOOK_EVERY)
            if rank.world.uses_mpi:
                self._give_up("the program uses MPI")
            elif not self._standby and is_wanted():
                is_past_imports = await background.call(
                    rank.loop, partial(_is_past_imports, pid), inf
                )
                if is_wanted() and self._is_python and is_past_imports is not False:
                    await self._start(attempt + 1)
                elif is_wanted() and is_past_imports:
                    self._give_up(_NOT_PYTHON)

    async def _start(self, attempt: int) -> None:
        rank, start = self.rank, self.rank.start
        pages = procfs.read(self._pid, "statm").split()[1:2]
        guess = min(sum(map(int, pages)) * os.sysconf("SC_PAGESIZE"), _LARGEST_GUESS)
        if cgroup.memory_left(rank.parent.pid) < 2 * guess * start.local_size:
            self._give_up("there is too little memory for a standby")
            return
        self._is_starting, now = True, self._surroundings
        try:
            changes = rank.variables(attempt, start.replace(master_port=start.next_port))
            ahead = now._replace(environ=now.environ | changes)
            standby = Standby(rank.parent, ahead, self._send_extras)
            await standby.start(self._stop_before, self._unfit)
            self._standby = standby
            self._groups.update(standby.groups)
        except OSError as error:
            self._give_up(f"a standby could not be started: {error.strerror}")
        self._is_starting = False

    def _send_extras(self) -> None:
        standby, is_wanted = self._standby, self._extras and not self._refuses_extras
        if is_wanted and standby and standby.is_held and not standby.has_extras:
            standby.load_extras(*self._extras)

    def _unfit(self, step: int, why: str) -> None:
        self._kill()
        if step:
            self._cut(step, why)
        else:
            self._give_up(why)

    def _cut(self, step: int, why: str) -> None:
        if step == _EXTRAS:
            self._refuses_extras = True
            self._cut_because = self._cut_because or f"{why}, so it was not loaded ahead"
        else:
            self._stop_before = step
            self._cut_because = f"{why}, so that import and later ones were not loaded ahead"

    def _give_up(self, why: str) -> None:
        if not self._obstacle:
            self._obstacle = why
            self.rank.send(p.Warn("warm", f"--warm has no effect, because {why}"))
        self._kill()

    def _kill(self) -> None:
        if self._standby:
            self._standby.kill()
            self._standby = None


def _is_past_imports(pid: int) -> bool | None:
    """None if its stack cannot be read."""
    with contextlib.suppress(cpython.Unreadable, StopIteration):
        files = [frame.file for frame in next(cpython.stacks(pid)).frames]
        has_begun = any(not file.startswith("<frozen ") for file in files)
        return has_begun and not any("importlib._bootstrap" in file for file in files)
    return None


def _interpreter(argv: list[str]) -> str:
    path = programs.find(argv[0]) or ""
    return programs.find(programs.interpreter_of(path) or path) or ""


def _is_itself(argv: list[str], seen: list[str], pid: int) -> bool:
    """Whether that process is the command, with no wrapper: one would run ahead of its time."""
    try:
        is_same = os.path.samefile(_interpreter(argv), f"/proc/{pid}/exe")
    except OSError:
        return False
    return is_same and seen[len(seen) - len(argv) + 1 :] == argv[1:]
