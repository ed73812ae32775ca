"""A rank's evidence on who holds the others up. rules/hang/ draws the conclusion."""

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system.loop import Timer

_LONG = 10.0


class Hangs(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        self._timer = Timer()
        if rank.place.size > 1 and not rank.settings.serve:
            rank.world.on_barrier.append(self._time_barrier)

    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose not in p.OF_HANGS:
            return {}
        from rankguard_launcher.observe.hangs import evidence

        return await evidence.gather(self.rank, purpose, deadline)

    def ending(self) -> None:
        self._timer.cancel()

    def _time_barrier(self) -> None:
        self._timer.cancel()
        self._timer = self.rank.loop.later(_LONG, self._tell_if_at_barrier)

    def _tell_if_at_barrier(self) -> None:
        if self.rank.world.at_barrier:
            self.rank.send(p.LongAtBarrier())
