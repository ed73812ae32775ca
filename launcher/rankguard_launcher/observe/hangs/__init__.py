"""A rank's evidence on who holds the others up. rules/hang/ draws the conclusion."""

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.model import protocol as p


class Hangs(RankPlugin):
    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose not in (p.STALLED, p.WARNING, p.TIMEOUT):
            return {}
        from rankguard_launcher.observe.hangs import evidence

        return await evidence.gather(self.rank, purpose, deadline)
