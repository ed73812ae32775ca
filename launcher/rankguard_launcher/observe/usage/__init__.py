"""Processor, memory and GPU use of a rank's processes, for `rankguard status`."""

import contextlib
from functools import cached_property

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.model.protocol import STATUS
from rankguard_launcher.system.background import Background


class Usage(RankPlugin):
    @cached_property
    def _driver(self) -> Background:
        return Background(self.rank.loop)  # a GPU's may hang

    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose != STATUS:
            return {}
        import psutil

        from rankguard_launcher.observe.usage import nvml

        loop, processes = self.rank.loop, []
        pids = {process.pid for role in ("rank", "task") for process in self.rank.family(role)}
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                processes.append(psutil.Process(pid))
                processes[-1].cpu_percent()
        of_gpus: dict[str, float] = {}
        if not self._driver.backlog:
            self._driver.do(lambda: of_gpus.update(nvml.usage(pids)))
        await loop.sleep(0.1)
        facts: Facts = {"cpu_percent": 0.0, "memory_bytes": 0}
        for each in processes:
            with contextlib.suppress(psutil.Error):
                facts["cpu_percent"] += each.cpu_percent()
                facts["memory_bytes"] += each.memory_info().rss
        await self._driver.finish(deadline - loop.now)
        return facts | of_gpus
