"""Processor and memory use of a rank's processes, for `rankguard status`."""

import contextlib

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.model.protocol import STATUS


class Usage(RankPlugin):
    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose != STATUS:
            return {}
        import psutil

        processes = []
        for pid in {process.pid for role in ("rank", "task") for process in self.rank.family(role)}:
            with contextlib.suppress(psutil.Error):
                processes.append(psutil.Process(pid))
                processes[-1].cpu_percent()
        await self.rank.loop.sleep(0.1)
        facts: Facts = {"cpu_percent": 0.0, "memory_bytes": 0}
        for each in processes:
            with contextlib.suppress(psutil.Error):
                facts["cpu_percent"] += each.cpu_percent()
                facts["memory_bytes"] += each.memory_info().rss
        return facts
