"""--bind: each rank's own cores, or its NUMA node."""

import os

from rankguard_launcher.drivers.agent.plugin import Command, RankPlugin
from rankguard_launcher.features.binding import cpus
from rankguard_launcher.system import gpus


class Binding(RankPlugin):
    def prepare(self, command: Command) -> None:
        rank, start = self.rank, self.rank.start
        allowed = frozenset(os.sched_getaffinity(rank.parent.pid))
        place = start.local_rank, start.local_size
        command.cpus = {*cpus.choose(rank.settings.bind or "", *place, allowed, gpus.visible())}
