"""Progress, and processor, memory and GPU use of a rank's processes, for `rankguard status`."""

import contextlib

import psutil

from rankguard_launcher.drivers.rank.survey.subject import Facts, Subject
from rankguard_launcher.system import nvml
from rankguard_launcher.system.worker import Worker


class Usage:
    def __init__(self, of: Subject) -> None:
        self._of, self._loop = of, of.runtime.loop
        self._driver = Worker(self._loop)  # a GPU's may hang

    async def measure(self, deadline: float) -> Facts:
        of, processes = self._of, []
        of.progress.look()
        pids = {process.pid for family in of.families().values() for process in family}
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                processes.append(psutil.Process(pid))
                processes[-1].cpu_percent()
        of_gpus: dict[str, float] = {}
        if not self._driver.backlog:
            self._driver.do(lambda: of_gpus.update(nvml.usage(pids)))
        await self._loop.sleep(0.1)
        facts: Facts = {"cpu_percent": 0.0, "memory_bytes": 0}
        for each in processes:
            with contextlib.suppress(psutil.Error):
                facts["cpu_percent"] += each.cpu_percent()
                facts["memory_bytes"] += each.memory_info().rss
        await self._driver.finish(deadline - self._loop.now)
        facts |= {"progress": of.progress.facts(), "torch_trouble": of.collectives.trouble}
        return facts | of_gpus
