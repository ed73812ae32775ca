"""--bind: each rank's own cores, or its NUMA node."""

import os

from rankguard_launcher.drivers.agent.plugin import Command, RankPlugin
from rankguard_launcher.features.binding import cpus
from rankguard_launcher.model.protocol import Warn
from rankguard_launcher.observe import hardware

_DRIVER_WAIT = 10.0


class Binding(RankPlugin):
    async def starting(self) -> None:
        self._gpus: list[str] = []  # their PCI addresses
        if not (watcher := hardware.watcher_of(self.rank)):
            return
        if not (watcher.gpus or await watcher.look(_DRIVER_WAIT) or watcher.is_gone):
            words = "NVIDIA's driver does not answer, so --bind cannot place ranks near their GPUs"
            self.rank.send(Warn("bind", words))
        self._gpus = [gpu.address for gpu in watcher.gpus]

    def prepare(self, command: Command) -> None:
        rank, start = self.rank, self.rank.start
        allowed = frozenset(os.sched_getaffinity(rank.parent.pid))
        place = start.local_rank, start.local_size
        command.cpus = {*cpus.choose(rank.settings.bind or "", *place, allowed, self._gpus)}
