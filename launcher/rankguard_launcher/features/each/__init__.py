"""The variables that torchrun gives its ranks: with --each, and wherever we are the launcher."""

import socket

from rankguard._wire import net
from rankguard_launcher.drivers.agent.plugin import RankPlugin
from rankguard_launcher.model.protocol import Start, Warn
from rankguard_launcher.sites import gpu_binding


class TorchVariables(RankPlugin):
    async def starting(self) -> None:
        rank = self.rank
        problem = gpu_binding.local_rank_problem(rank.parent.environ, rank.start.local_rank)
        if problem and rank.settings.each and rank.job["attempt"] == 1:
            rank.send(Warn("LOCAL_RANK", problem))

    def variables(self, attempt: int, start: Start) -> dict[str, str]:
        place, settings, given = self.rank.place, self.rank.settings, self.rank.parent.environ
        values = {
            "RANK": place.rank,
            "WORLD_SIZE": place.size,
            "LOCAL_RANK": start.local_rank,
            "LOCAL_WORLD_SIZE": start.local_size,
            "GROUP_RANK": start.host_rank,
            "GROUP_WORLD_SIZE": start.hosts,
            "ROLE_RANK": place.rank,
            "ROLE_WORLD_SIZE": place.size,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": self.rank.job["id"],
            "TORCHELASTIC_RESTART_COUNT": attempt - 1,
            "TORCHELASTIC_MAX_RESTARTS": settings.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        defaults = {"MASTER_ADDR": start.master_addr, "MASTER_PORT": start.master_port}
        if not given.get("NCCL_ASYNC_ERROR_HANDLING"):  # its old name, which it would beat
            defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = 1
        if start.hosts > 1 and (interface := settings.interface or _for_gloo(start)):
            defaults["GLOO_SOCKET_IFNAME"] = interface
        values |= {name: value for name, value in defaults.items() if not given.get(name)}
        return {name: str(value) for name, value in values.items()}


class MasterAddress(RankPlugin):
    """Most batch scripts export the first node's name, and rank 0 may not stay on that node."""

    def variables(self, attempt: int, start: Start) -> dict[str, str]:
        is_stale = start.rank_0_has_moved and self.rank.parent.environ.get("MASTER_ADDR")
        return {"MASTER_ADDR": start.master_addr} if is_stale else {}


def _for_gloo(start: Start) -> str | None:
    """Gloo listens at whatever the host's name resolves to, even if that is loopback."""
    try:
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    except OSError:
        pass
    family = socket.AF_INET6 if ":" in start.master_addr else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        if route.connect_ex((start.master_addr, 9)):  # looks the route up, and sends nothing
            return None
        return next((name for name, ip in net.interfaces() if ip == route.getsockname()[0]), None)
