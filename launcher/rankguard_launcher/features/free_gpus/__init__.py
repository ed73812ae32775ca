"""Before a restart: waiting until the driver has freed the GPU memory of the last attempt."""

from typing import TYPE_CHECKING

from rankguard_launcher.drivers.agent.plugin import RankPlugin
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.observe.hardware import Hardware
from rankguard_launcher.rules.ending import gpu_memory

if TYPE_CHECKING:
    from rankguard_launcher.observe.hardware.watches import GpuWatch

_LOOK_EVERY, _ANSWER_WAIT, _SAY_AFTER = 0.1, 2.0, 5.0


class FreeGpus(RankPlugin):
    _is_called_off = False

    def ending(self) -> None:
        family = (process for role in self.rank.children for process in self.rank.family(role))
        children = self.rank.children.values()
        self._pids = {process.pid for process in family} | {child.pid for child in children}

    async def obey(self, order: p.Message) -> None:
        self._is_called_off |= isinstance(order, p.NoRestart | p.Exit | p.LoseWorld)

    async def ended(self, order: p.Terminate) -> str:
        loop, watch = self.rank.loop, self.rank.plugin(Hardware).gpus
        if not (watch and order.may_restart and self.rank.settings.watch_hardware):
            return ""
        began, has_said = loop.now, False
        while held := await self._held(watch):
            waited, (number, size) = loop.now - began, max(held.items(), key=lambda pair: pair[1])
            what = f"GPU {number} still has {size >> 20} MiB of the job's memory in use"
            if waited >= gpu_memory.WAIT:
                return self._give_up(watch, number, f"{what} after {text.duration(waited // 1)}")
            if waited >= _SAY_AFTER and not has_said:
                has_said, most = True, text.duration(gpu_memory.WAIT)
                self.rank.send(
                    p.Warn("GPU memory", f"{what}. Waiting up to {most} for its release")
                )
            if await loop.until(lambda: self._is_called_off, _LOOK_EVERY):
                break
        return ""

    async def _held(self, watch: "GpuWatch") -> dict[int, int]:
        """By GPU. A driver that does not answer shows nothing, and the job goes on as it would."""
        watcher, held = watch.watcher, {}
        if await watcher.look(_ANSWER_WAIT):
            for before, now in zip(watcher.first, watcher.gpus, strict=True):
                if any(pid in self._pids for pid, _ in now.users):
                    watch.pids.setdefault(now.number, set()).update(self._pids)
                if now in watch.gpus and (size := gpu_memory.still_held(before, now, self._pids)):
                    held[now.number] = size
        return held

    def _give_up(self, watch: "GpuWatch", number: int, what: str) -> str:
        """In a container, the memory may be that of another job, whose processes we cannot see."""
        if number in watch.pids:
            return f"{what}; run nvidia-smi there to see what holds it"
        doubt = "It may be another job's, so the restart goes ahead"
        self.rank.send(p.Warn("unknown GPU memory", f"{what}. {doubt}"))
        watch.watcher.first = watch.watcher.gpus  # so that the next restart does not wait for it
        return ""
