"""A rank's stacks, read from outside: its processes may hold the GIL, be in C, or be stopped.

The rest of this folder loads on first use, since most jobs are never surveyed.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.model import protocol as p
from rankguard_launcher.sites import scheduler

if TYPE_CHECKING:
    from rankguard_launcher.observe.stacks.reader import Reader


class Stacks(RankPlugin):
    _is_over = False

    @cached_property
    def reader(self) -> "Reader":
        from rankguard_launcher.observe.stacks.reader import Reader

        return Reader(self.rank)

    async def started(self) -> None:
        if scheduler.current().job_id():
            self.rank.loop.start(self._keep_reading())

    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose == p.BEFORE_TERM:
            return await self.reader.before_signal(deadline)
        is_asked = purpose in (p.STACKS, p.NATIVE)
        return await self.reader.on_request(purpose, deadline) if is_asked else {}

    def close(self) -> None:
        self._is_over = True

    async def _keep_reading(self) -> None:
        """For where a scheduler's TERM may kill the program at the very moment that we get ours."""
        loop, started = self.rank.loop, self.rank.loop.now
        while not self._is_over:
            await loop.sleep(min(max((loop.now - started) / 10, 0.5), 30))
            with loop.only_watching():
                await self.reader.remember()
