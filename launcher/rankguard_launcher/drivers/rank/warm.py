"""--warm: when this rank gets a standby, and whether the standby becomes the next rank.

It lasts for as long as the supervisor. An import that turns out to be unfit costs the standby,
and every later standby stops before that import.
"""

import _thread
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from rankguard_launcher.drivers.rank.standby import VARIABLE, Standby, Surroundings
from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import cgroup, cpython, procfs, programs, stand_ins
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.runtime import Runtime

_LOOK_EVERY = 0.5
_LARGEST_GUESS = 1 << 30  # of a standby's memory
_EXIT_WAIT = 1.0
_EXTRAS = -1  # the number of the import of PyTorch's lazy modules
_NOT_PYTHON = "the command does not start Python 3.10 or later directly"


class Warm:
    def __init__(self, runtime: Runtime, send: Callable[[p.Message], object]) -> None:
        self._runtime, self._send = runtime, send
        self._stop_before = 0  # the number of an import, if one is unfit
        self._extras: list[str] = []  # what the live rank has said of PyTorch's lazy modules
        self._refuses_extras = False
        self._cut_because = ""  # why standbys leave something out
        self._was_stale = ""  # why a standby last had to start again
        self._obstacle = ""  # to having any standby
        self._standby: Standby | None = None
        self._groups: set[int] = set()  # of tracers, and of standbys that never became the rank
        self._timer = Timer()
        self._is_first, self._is_python = True, False

    def expect(
        self, world: World, of_next_attempt: Callable[[], dict[str, str]] | None, ranks_here: int
    ) -> None:
        """An attempt begins. `of_next_attempt` is None if it is the last."""
        self._world, self._of_next_attempt, self._ranks_here = world, of_next_attempt, ranks_here

    def spawn(
        self,
        argv: list[str],
        environ: dict[str, str],
        on_exit: Callable[[int], object],
        fds: Mapping[int, int],
    ) -> int:
        """The rank's command, from the standby if there is one."""
        self._runtime.children.reap()
        environ = environ | {VARIABLE: "live"}
        streams = [stand_ins.kind_of(fds.get(number, number)) for number in range(3)]
        self._surroundings = Surroundings(argv, environ, streams, os.sched_getaffinity(0))
        why = self._why_cold()
        if self._standby and not why:
            standby, self._standby = self._standby, None
            pmi = {int(fd): int(fd) for fd in [environ.get("PMI_FD", "")] if _is_open(fd)}
            standby.become_rank(environ, {0: 0, 1: 1, 2: 2, **fds, **pmi}, on_exit)
            self._groups.remove(standby.pid)
            self._pid, why = standby.pid, self._cut_because or standby.remark
        else:
            self._kill()
            self._pid = self._runtime.children.spawn(argv, environ, on_exit, fds, (), True)
        if why and not self._is_first:
            self._send(p.Cold(why))
        if self._is_first and not os.path.basename(_interpreter(argv)).startswith("python"):
            self._give_up(_NOT_PYTHON)
        self._is_first = False
        self._look_later()
        return self._pid

    def learn(self, pid: int, message: list[Any]) -> None:
        match message:
            case ["began", words] if not self._is_python:
                self._is_python = _is_itself(self._surroundings.argv, words.split("\0"), pid)
            case ["loaded", *facts] if not self._extras:
                self._extras = facts
                self._send_extras()
            case ["cold", why, step]:
                self._send(p.Cold(why))
                if step and why == self._was_stale:  # such as a checkpoint, which will change again
                    self._cut(step, why)
                self._was_stale = why

    async def end(self) -> None:
        self._timer.cancel()
        self._obstacle = "the job is over"
        self._kill()
        family = self._runtime.children.family
        await self._runtime.loop.until(lambda: not any(map(family, self._groups)), _EXIT_WAIT)

    def _why_cold(self) -> str:
        if self._standby:
            self._standby.halt()
        if not (standby := self._standby):
            too_soon = self._cut_because or "the last attempt ended before a standby had started"
            return self._obstacle or (too_soon if self._is_python else _NOT_PYTHON)
        if not standby.is_alive:
            return "its standby had died"
        if not standby.is_held:
            return "its standby was still loading"
        difference = standby.surroundings.difference(self._surroundings)
        return difference and f"{difference} has changed since its standby started"

    def _look_later(self) -> None:
        self._timer.cancel()
        self._timer = self._runtime.loop.later(_LOOK_EVERY, self._look)

    def _look(self) -> None:
        """A standby starts after the live rank's imports, which may make the caches it needs."""
        if self._obstacle or not self._of_next_attempt:
            return
        if self._world.dialled:
            self._give_up("the program uses MPI")
        elif self._standby or not self._runtime.children.awaits(self._pid):
            self._look_later()
        else:
            with contextlib.suppress(RuntimeError):  # no thread is to be had
                _thread.start_new_thread(self._read_stack, (self._pid,))

    def _read_stack(self, pid: int) -> None:
        """On a thread, because it may block."""
        is_past_imports = _is_past_imports(pid)
        self._runtime.loop.from_thread(lambda: self._saw(pid, is_past_imports))

    def _saw(self, pid: int, is_past_imports: bool | None) -> None:
        is_live = pid == self._pid and self._runtime.children.awaits(pid)
        if self._obstacle or not (is_live and self._of_next_attempt):
            return
        if self._is_python and is_past_imports is not False:
            self._start(self._of_next_attempt)
        elif is_past_imports:
            self._give_up(_NOT_PYTHON)
        self._look_later()

    def _start(self, of_next_attempt: Callable[[], dict[str, str]]) -> None:
        pages = procfs.read(self._pid, "statm").split()[1:2]
        guess = min(sum(map(int, pages)) * os.sysconf("SC_PAGESIZE"), _LARGEST_GUESS)
        if cgroup.memory_left() < 2 * guess * self._ranks_here:
            self._give_up("there is too little memory for a standby")
            return
        try:
            now = self._surroundings
            ahead = now._replace(environ=now.environ | of_next_attempt())
            listeners = self._send_extras, self._unfit
            self._standby = Standby(self._runtime, ahead, self._stop_before, *listeners)
            self._groups.update(self._standby.groups)
        except OSError as error:
            self._give_up(f"a standby could not be started: {error.strerror}")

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
            self._send(p.Trouble("warm", f"--warm has no effect, because {why}"))
        self._kill()

    def _kill(self) -> None:
        if self._standby:
            self._standby.kill()
            self._standby = None


def _is_open(fd: str) -> bool:
    return fd.isdecimal() and os.path.exists(f"/proc/self/fd/{fd}")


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
