"""--probe: a health check, which the first rank of each host runs. rules/probe.py judges it.

Where Slurm gives each task its own GPUs, no one task can see them all. Then the probe runs once for
each set of GPUs.
"""

from collections.abc import Callable, Mapping

from rankguard_launcher.drivers.agent.plugin import RankPlugin
from rankguard_launcher.model.protocol import Failed
from rankguard_launcher.model.settings import HOOK_VARIABLE, Settings
from rankguard_launcher.rules import probe
from rankguard_launcher.sites import gpu_binding, placement
from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime


class Probe(RankPlugin):
    _is_over = False

    async def started(self) -> None:
        rank, environ = self.rank, self.rank.parent.environ
        first = rank.shared.setdefault(f"probe {gpu_binding.gpus_of(environ)}", rank.place.rank)
        is_own = gpu_binding.is_bound(environ) and first == rank.place.rank
        if rank.start.local_rank == 0 or is_own:
            rank.loop.start(self._keep_probing())

    def ending(self) -> None:
        self._is_over = True

    async def _keep_probing(self) -> None:
        rank, loop = self.rank, self.rank.loop
        rules = probe.Probe(rank.settings, loop.now)
        while not self._is_over:
            started, parts = loop.now, (rank.parent, rank.settings, rank.parent.environ)
            _, failure = await run_once(*parts, rules, lambda: self._is_over)
            if failure and not self._is_over:
                rank.send(failure)
                return
            await loop.sleep(started + rank.settings.probe_interval - loop.now)


async def run_once(
    runtime: Runtime,
    settings: Settings,
    environ: Mapping[str, str],
    rules: probe.Probe,
    is_called_off: Callable[[], object] = bool,
) -> tuple[bool, Failed | None]:
    """Whether it has passed; and the host's failure, if the rules now say so."""
    argv, started = ["/bin/sh", "-c", settings.probe or ""], runtime.loop.now
    environ = placement.without_world(environ) | {HOOK_VARIABLE: "probe"}
    status, output = await short_command.run(
        runtime, argv, environ, settings.probe_interval, is_called_off=is_called_off
    )
    return status == 0, rules.judge(started, status, output)
