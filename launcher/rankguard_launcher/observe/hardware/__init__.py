"""What the host's GPUs and InfiniBand ports report. rules/attempt/devices.py says what it explains.

A host that has neither loads no other file of this folder.
"""

import os
from typing import TYPE_CHECKING

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import hardware
from rankguard_launcher.model import protocol as p
from rankguard_launcher.sites import gpu_binding
from rankguard_launcher.system import gpus

if TYPE_CHECKING:
    from rankguard_launcher.observe.hardware.watcher import Watcher
    from rankguard_launcher.observe.hardware.watches import GpuWatch, PortWatch

_ADAPTERS = "/sys/class/infiniband"
_LAST_LOOK, _LOOK_IN_A_SURVEY = 2.0, 0.3


class Hardware(RankPlugin):
    gpus: "GpuWatch | None" = None
    _ports: "PortWatch | None" = None

    async def starting(self) -> None:
        """Before the rank, since the driver keeps no event from before we asked for them."""
        if self.rank.settings.watch_hardware or self.rank.settings.bind:
            self.gpus = await _gpu_watch(self.rank)
        if self.rank.settings.watch_hardware:
            self._ports = _port_watch(self.rank)

    def exited(self) -> None:
        if self.gpus:  # now, since a launcher may kill us all for that exit
            self.gpus.watcher.ask()

    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose in (p.STALLED, p.WARNING):
            await self._look(_LOOK_IN_A_SURVEY, is_patient=False)
        elif purpose in (p.STATUS, p.THROTTLING) and self.gpus:
            wait = _LOOK_IN_A_SURVEY if purpose == p.STATUS else deadline - self.rank.loop.now
            return self._use(self.gpus) if await self.gpus.watcher.look(wait) else {}
        return {}

    def ending(self) -> None:
        if self.gpus:
            self.gpus.is_ending = True

    async def ended(self, order: p.Terminate) -> str:
        if order.has_failed and self.rank.settings.watch_hardware:
            await self._look(_LAST_LOOK, is_patient=True)
        return ""

    async def finish(self) -> None:
        watch = self.rank.shared.get(_key(self.rank))
        if watch and watch.watcher.runtime is self.rank.parent:
            await watch.watcher.stop()

    async def _look(self, timeout: float, is_patient: bool) -> None:
        """Only after a patient look does the driver's silence mean anything."""
        if self._ports:
            await self._ports.look(timeout)
        if self.gpus and not is_patient:
            await self.gpus.watcher.look(timeout)
        elif self.gpus and await self.gpus.look(timeout):
            self.rank.send(p.GpusAnswered())

    def _use(self, watch: "GpuWatch") -> Facts:
        """The share of time is the GPU's, whoever else uses it."""
        family = (process for role in ("rank", "task") for process in self.rank.family(role))
        pids, facts = {process.pid for process in family}, Facts()
        used = [gpu for gpu in watch.gpus if any(pid in pids for pid, _ in gpu.users)]
        if memory := sum(size for gpu in used for pid, size in gpu.users if pid in pids):
            facts["gpu_memory_bytes"] = memory
        if shares := [gpu.percent for gpu in used if gpu.percent is not None]:
            facts["gpu_percent"] = max(shares)
        # Where NVML does not show the job's processes, any of the GPUs may be this rank's.
        for gpu in used if watch.pids else watch.gpus:
            if words := hardware.of_throttling(gpu.throttling):
                facts.setdefault("throttled", f"GPU {gpu.number} {words}")
        return facts


def watcher_of(rank: Processes) -> "Watcher | None":
    watch = rank.plugin(Hardware).gpus
    return watch.watcher if watch else None


def _key(rank: Processes) -> str:
    return f"GPUs {gpu_binding.gpus_of(rank.parent.environ)}"


async def _gpu_watch(rank: Processes) -> "GpuWatch | None":
    if "has NVML" not in rank.shared:
        rank.shared["has NVML"] = gpus.has_driver()
    if not rank.shared["has NVML"] or rank.parent.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    from rankguard_launcher.observe.hardware.watches import GpuWatch

    is_first = _key(rank) not in rank.shared
    if is_first:
        rank.shared[_key(rank)] = GpuWatch(rank)
    watch: GpuWatch = rank.shared[_key(rank)]
    watch.add(rank)
    if is_first:
        await watch.start()
    return watch


def _port_watch(rank: Processes) -> "PortWatch | None":
    if "ports" not in rank.shared and os.path.isdir(_ADAPTERS):
        from rankguard_launcher.observe.hardware.watches import PortWatch

        rank.shared["ports"] = PortWatch(rank)
    watch: PortWatch | None = rank.shared.get("ports")
    if watch:
        watch.add(rank)
    return watch
