"""--trace-mpi: trace.c is preloaded into the rank, and says which MPI call the rank is in."""

import os
import time

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.observe.mpi_trace.memory import MISFIT, RUNNING, UNUSED, Memory
from rankguard_launcher.system import procfs, python, short_command

_BUILD_WAIT = 60.0
_answers: list[short_command.Answer | None] = []  # of this host's one build; None while it runs


class MpiTrace(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        self._library, self._has_told_time = "", False
        self._memory: Memory | None = None

    async def obey(self, order: p.Message) -> None:
        rank = self.rank
        if not isinstance(order, p.Start):
            return
        if not _answers:
            _answers.append(None)
            argv = python.command(f"{__name__}.build", *rank.job["command"])
            environ = {**rank.parent.environ, "PYTHONIOENCODING": "utf-8"}
            _answers[0] = await short_command.run(rank.parent, argv, environ, _BUILD_WAIT, 1)
        await rank.loop.until(lambda: _answers[0], _BUILD_WAIT)
        status, output = _answers[0] or (None, "")
        if status != 0 or not os.path.isfile(output):
            self._warn(output or "building it took too long")
            return
        self._memory = rank.kept["mpi_trace"] = rank.kept.get("mpi_trace") or Memory()
        self._memory.clear()
        self._library = output

    def variables(self, attempt: int, start: p.Start) -> dict[str, str]:
        if not self._memory:
            return {}
        place, others = self.rank.place, self.rank.parent.environ.get("LD_PRELOAD", "")
        return {
            "LD_PRELOAD": f"{self._library}:{others}".rstrip(":"),
            "_RANKGUARD_TRACE": f"{place.rank} {place.size} {self._memory.path}",
        }

    @property
    def _traced(self) -> Memory | None:
        memory = self._memory
        if memory and memory.head.state == MISFIT:
            self._warn("the program uses another MPI than mpicc does; name its compiler in MPICC")
        return memory if memory and memory.head.state not in (UNUSED, MISFIT) else None

    async def facts(self, purpose: str, deadline: float) -> Facts:
        if not (memory := self._traced):
            return {}
        if purpose in p.OF_HANGS:
            return {"mpi": memory.facts()}
        (total, inside), head = memory.times(), memory.head
        if purpose == p.STATUS:
            return {"mpi_percent": round(100 * inside / total)}
        if purpose != p.MPI_PACE or head.state != RUNNING:
            return {}
        awake = sum(map(int, procfs.read(head.thread, "schedstat").split()[:2])) / 1e9
        own = head.processor_outside / 1e9 + total - (awake or total)
        since_poll = time.monotonic() - head.polled_at / 1e9
        return {"sample": [total, inside, head.calls, own, since_poll]}

    def exited(self) -> None:
        rank = self.rank
        if self._memory and self._memory.head.state == UNUSED and rank.world.finalized:
            self._warn("the program did not load it, as one that is linked statically does not")
        self.ending()

    def ending(self) -> None:
        if not self._has_told_time and (memory := self._traced):
            self._has_told_time, (total, inside) = True, memory.times()
            self.rank.send(p.TimeInMpi(round(inside / total, 3)))

    def _warn(self, why: str) -> None:
        self.rank.send(p.Warn("mpi-trace", f"the job runs without --trace-mpi: {why}"))
