"""--warm: what this rank's program imports, and a standby that imports the same ahead of time.

It lasts for as long as the supervisor. An import that turns out to be unfit ends the list there,
and a new standby loads what came before it.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from rankguard_launcher.drivers.rank.standby import VARIABLE, Import, Standby
from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import cgroup, procfs, programs
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.runtime import Runtime

_SETTLING = 0.5  # the live rank has this long without an import before a standby gets one
_LARGEST_GUESS = 1 << 30  # of a standby's memory
_EXIT_WAIT = 1.0
_NOT_PYTHON = "the command does not start Python 3.10 or later directly"


class Warm:
    def __init__(self, runtime: Runtime, send: Callable[[p.Message], object]) -> None:
        self._runtime, self._send = runtime, send
        self._imports: list[Import] = []
        self._cut_because = ""  # why the list takes no more
        self._obstacle = ""  # to having any standby
        self._standby: Standby | None = None
        self._groups: list[int] = []  # of standbys that never became the rank
        self._timer = Timer()
        self._attempts = self._starts = 0
        self._is_python = False

    def expect(self, world: World, of_next_attempt: Callable[[], dict[str, str]]) -> None:
        """An attempt begins."""
        self._world, self._of_next_attempt = world, of_next_attempt

    def spawn(
        self,
        argv: list[str],
        environ: dict[str, str],
        on_exit: Callable[[int], object],
        fds: Mapping[int, int],
    ) -> int:
        """The rank's command, from the standby if there is one."""
        self._runtime.children.reap()
        standby, self._standby = self._standby, None
        self._argv, self._environ = argv, environ | {VARIABLE: "learn"}
        self._timer.cancel()
        if standby and standby.is_alive:
            pmi = {int(fd): int(fd) for fd in [environ.get("PMI_FD", "")] if _is_open(fd)}
            standby.become_rank(self._environ, {0: 0, 1: 1, 2: 2, **fds, **pmi}, on_exit)
            self._groups.remove(standby.pid)
            self._pid, self._starts, why = standby.pid, 1, self._cut_because
            self._schedule()
        else:
            self._pid = self._runtime.children.spawn(argv, self._environ, on_exit, fds, (), True)
            self._starts, why = 0, "its standby had died" if standby else self._why_none()
        if self._attempts and why:
            self._send(p.Cold(why))
        self._attempts += 1
        return self._pid

    def learn(self, pid: int, message: list[Any]) -> None:
        match message:
            case ["began", words]:
                self._starts += 1
                self._is_python = _is_itself(self._argv, words.split("\0"), pid)
                if self._starts > 1:
                    self._give_up("the program replaces itself with another")
            case ["loaded", name, changed, foreign] if not self._cut_because:
                if foreign:
                    self._cut(len(self._imports), f"{name} imports {foreign}, which is no library")
                elif all(name != known.name for known in self._imports):
                    self._imports.append(Import(name, changed.split("\0") if changed else []))
            case ["cold", why]:
                self._give_up(why)
                self._send(p.Cold(why))
        self._schedule()

    async def end(self) -> None:
        self._give_up("the job is over")
        family = self._runtime.children.family
        await self._runtime.loop.until(lambda: not any(map(family, self._groups)), _EXIT_WAIT)

    def _why_none(self) -> str:
        too_soon = "the last attempt ended before a standby had started"
        return self._obstacle or (too_soon if self._is_python else _NOT_PYTHON)

    def _schedule(self) -> None:
        self._timer.cancel()
        self._timer = self._runtime.loop.later(_SETTLING, self._advance)

    def _advance(self) -> None:
        if self._world.dialled:
            self._give_up("the program uses MPI")
        is_last = self._attempts > int(self._environ["TORCHELASTIC_MAX_RESTARTS"])
        if self._obstacle or is_last or not self._is_python:
            return
        standby = self._standby = self._standby or self._start()
        if standby and not standby.is_busy and standby.sent < len(self._imports):
            standby.load(self._imports[standby.sent])

    def _start(self) -> Standby | None:
        pages = procfs.read(self._pid, "statm").split()[1:2]
        guess = min(sum(map(int, pages)) * os.sysconf("SC_PAGESIZE"), _LARGEST_GUESS)
        if cgroup.memory_left() < 2 * guess * int(self._environ["LOCAL_WORLD_SIZE"]):
            self._give_up("there is too little memory for a standby")
            return None
        # It must have no way into this attempt's MPI world.
        environ = {n: v for n, v in self._environ.items() if not n.startswith("PMIX_SERVER_URI")}
        try:
            environ |= self._of_next_attempt()
            standby = Standby(self._runtime, self._argv, environ, self._answered)
        except OSError as error:
            self._give_up(f"a standby could not be started: {error.strerror}")
            return None
        self._groups.append(standby.pid)
        return standby

    def _answered(self, problem: str) -> None:
        assert self._standby
        if problem:
            at = self._standby.sent - 1
            self._cut(at, f"{self._imports[at].name} {problem}")
            self._kill()
        self._advance()

    def _cut(self, at: int, why: str) -> None:
        self._cut_because = f"{why}, so it and later imports were not loaded ahead"
        del self._imports[at:]

    def _give_up(self, why: str) -> None:
        self._obstacle = self._obstacle or why
        self._kill()

    def _kill(self) -> None:
        if self._standby:
            self._standby.kill()
            self._standby = None


def _is_open(fd: str) -> bool:
    return fd.isdecimal() and os.path.exists(f"/proc/self/fd/{fd}")


def _is_itself(argv: list[str], seen: list[str], pid: int) -> bool:
    """Whether that process is the command, with no wrapper: one would run ahead of its time."""
    path = programs.find(argv[0]) or ""
    interpreter = programs.find(programs.interpreter_of(path) or path)
    try:
        is_same = bool(interpreter) and os.path.samefile(interpreter or "", f"/proc/{pid}/exe")
    except OSError:
        return False
    return is_same and seen[len(seen) - len(argv) + 1 :] == argv[1:]
