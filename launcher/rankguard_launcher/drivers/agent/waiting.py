"""Looks at where a rank's threads are, for rules/waiting.py, once a rank has left or failed."""

import os
import re
import signal
from collections.abc import Callable

from rankguard_launcher.drivers.agent.world import World
from rankguard_launcher.rules.waiting import Look, Seen, Waiting
from rankguard_launcher.system import procfs, spin
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.procfs import Process

_MPI = (
    r"lib(mpi|open-pal|open-rte|pmi|uc[cmpst]|fabric|psm|hcoll|event|ibverbs|mlx)|mca_"
    r"|lib.*-fi\.so"  # libfabric's providers, which Intel MPI has as libraries of their own
)


class WaitWatch:
    def __init__(
        self, parent: Parent, pid: int, world: World, on_change: Callable[[str], object] | None
    ) -> None:
        """With no `on_change` it is for a survey, which sends the rank no signal."""
        self.rules = Waiting(world.answers, parent.loop.now)
        self._parent, self._pid, self._world, self._on_change = parent, pid, world, on_change
        self._spinner: Process | None = None  # a process whose main thread was seen in MPI
        self._code: dict[int, spin.Code] = {}
        self._is_stopped = False
        parent.loop.later(0, lambda: parent.loop.start(self._watch()))

    def stop(self) -> None:
        self._is_stopped = True

    async def _watch(self) -> None:
        loop, rules = self._parent.loop, self.rules
        with loop.only_watching():
            while not self._is_stopped:
                before, look = rules.state, await self._look()
                if self._is_stopped:
                    return
                if rules.judge(look, loop.now) and self._spinner:
                    self._spinner.send(signal.SIGURG)  # the start-up hook's handler answers
                if self._on_change and rules.state != before:
                    self._on_change(rules.state)
                await loop.sleep(rules.pause)

    async def _look(self) -> Look:
        family, world = self._parent.children.family(self._pid), self._world
        work = sum(one.written() for one in family), sum(one.seconds() for one in family)
        is_stopped = any(process.state == "T" for process in family)
        seen = Seen.NOWHERE if world.at_barrier else await self._find(family)
        can_be_asked = self._on_change and self._spinner and self._spinner.pid in world.can_answer
        return Look(seen, world.at_barrier, *work, is_stopped, bool(can_be_asked))

    async def _find(self, family: list[Process]) -> Seen:
        seen, known, self._code = Seen.NOWHERE, self._code, {}
        for process in family:
            tids = map(int, procfs.entries(process.pid, "task"))
            running = [tid for tid in tids if (thread := procfs.find(tid)) and thread.state == "R"]
            code = (known.get(process.pid) or spin.libraries(process.pid)) if running else []
            for tid in running if any(name.startswith("libmpi") for *_, name in code) else ():
                if self._is_stopped or not (place := await self._parent.children.trap(tid)):
                    return Seen.DENIED if os.path.exists(f"/proc/{tid}") else Seen.ELSEWHERE
                library, is_guess = spin.library_at(*place, code)
                if re.match(_MPI, library):
                    seen, self._code[process.pid] = Seen.IN_MPI, code
                    self._spinner = process if tid == process.pid else self._spinner
                elif not is_guess:
                    return Seen.ELSEWHERE
        return seen
