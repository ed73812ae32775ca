"""The commands and variables that this rank's children start with."""

import os
import socket
from typing import Any

import rankguard
from rankguard._wire import net
from rankguard._wire.job import VARIABLE
from rankguard_launcher.model.protocol import Start
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites import placement
from rankguard_launcher.system import python

_HOOK = os.path.join(os.path.dirname(rankguard.__file__), "_hook")
_LONGEST_VALUE = 32_000  # in characters: exec takes 128 KiB for one variable
_THIS_JOB_ONLY = [
    "RANKGUARD_" + name
    for name in (
        *("EACH", "REPORT", "MLFLOW", "REQUEUE", "MAX_RESTARTS", "LABEL", "SHOW_RANKS"),
        *("RESTART_DELAY", "NO_RESTART_ON", "MAX_FAILED_STARTS", "MIN_NODES", "WARM"),
        *("ON_RESTART", "ON_EXIT", "SERVER", "LEADER", "FOLLOWER", "STOP_HELPER"),
        *("WANDB", "METRICS", "CONFIG", "BIND", "HOLD"),
        *("NNODES", "NPROC_PER_NODE", "NODE_RANK", "RDZV_ENDPOINT", "RDZV_ID"),
    )
]


def has_own_server(settings: Settings, rank: int) -> bool:
    other = settings.follower if rank else settings.leader
    return settings.serve and not (settings.server or other)


class Environment:
    def __init__(
        self, job: dict[str, Any], settings: Settings, place: placement.Place, start: Start, at: str
    ) -> None:
        """`at` is the address and token of the supervisor's socket."""
        self._settings, self._place, self._at = settings, place, at
        self._base = {**os.environ, "PYTHONPATH": _with_hook(os.environ.get("PYTHONPATH", ""))}
        if not settings.serve and place.launcher == "openmpi" and "OMPI_COMMAND" in self._base:
            _name_command(self._base, *job["command"])
        self._shared = {"RANKGUARD_JOB_ID": job["id"], "RANKGUARD_ATTEMPT": str(job["attempt"])}
        if job["run_id"]:
            self._shared["MLFLOW_RUN_ID"] = job["run_id"]
        self._stop = {
            "_RANKGUARD_STOP_ADDRESS": f"ipc://@rankguard-{os.urandom(12).hex()}",
            "_RANKGUARD_STOP_KEY": os.urandom(32).hex(),
        }
        self.torchrun = None
        if settings.torchrun:
            from rankguard_launcher.drivers.rank.torchrun import Torchrun

            self.torchrun = Torchrun(settings.torchrun, place.rank, start.local_rank)
        self._of_rank = self._torch_variables(job, start)
        self._job, self._start = job, start
        self._server = settings.follower if place.rank else settings.leader
        self._helper = settings.stop_helper
        if settings.server:
            from rankguard_launcher.sites import trtllm

            self._shared |= trtllm.variables(self._base, place, settings)
            self._server = self._server or (trtllm.FOLLOWER if place.rank else trtllm.LEADER)
            self._helper = self._helper or python.command("rankguard._servers.stop", "trtllm")

    def server_command(self) -> list[str]:
        own = self._settings.interface or "", "helper" if self._helper else ""
        return self._server or python.command("rankguard._servers.server", *own)

    def helper_command(self) -> list[str]:
        return self._helper or python.command("rankguard._servers.stop")

    def in_world(self) -> dict[str, str]:
        """For the rank's server or command. Call `seal` once the relays have changed it."""
        environ = {**self._base, **self._shared, **self._of_rank}
        return environ | self._stop if self._settings.serve else environ

    def of_next_attempt(self) -> dict[str, str]:
        """Those that change from one attempt to the next, if the supervisors stay."""
        job = self._job | {"attempt": self._job["attempt"] + 1}
        start = self._start.replace(master_port=self._start.next_port)
        return self._torch_variables(job, start) | {"RANKGUARD_ATTEMPT": str(job["attempt"])}

    def outside_world(self, role: str) -> dict[str, str]:
        environ = placement.without_world({**self._base, **self._shared})
        if self._place.size == 1 and os.environ.get("SLURM_PROCID") == "0":
            environ["SLURM_PROCID"] = "0"  # true of the task too, and frameworks count on it
        return self.seal(environ | (self._stop if role == "helper" else {}), role)

    def seal(self, environ: dict[str, str], role: str) -> dict[str, str]:
        environ[VARIABLE] = f"{self._at} {role} {self._place.rank} {self._place.size}"
        ours = [*self._shared, *self._of_rank, *_THIS_JOB_ONLY]
        placement.mark_as_outer(environ, [name for name in ours if "KEY" not in name])
        return environ

    def _torch_variables(self, job: dict[str, Any], start: Start) -> dict[str, str]:
        if self._settings.is_passive:
            return {}
        rank, size = self._place.rank, self._place.size
        values = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": start.local_rank,
            "LOCAL_WORLD_SIZE": start.local_size,
            "GROUP_RANK": start.host_rank,
            "GROUP_WORLD_SIZE": start.hosts,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": job["id"],
            "TORCHELASTIC_RESTART_COUNT": job["attempt"] - 1,
            "TORCHELASTIC_MAX_RESTARTS": self._settings.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        defaults = {"MASTER_ADDR": start.master_addr, "MASTER_PORT": start.master_port}
        if not os.environ.get("NCCL_ASYNC_ERROR_HANDLING"):  # its old name, which it would beat
            defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = 1
        if start.hosts > 1 and (interface := self._settings.interface or _for_gloo(start)):
            defaults["GLOO_SOCKET_IFNAME"] = interface
        values |= {name: value for name, value in defaults.items() if not os.environ.get(name)}
        values |= self.torchrun.variables(job["attempt"]) if self.torchrun else {}
        return {name: str(value) for name, value in values.items()}


def _name_command(environ: dict[str, str], program: str, *arguments: str) -> None:
    """Open MPI has put ours in these. Version 4 makes MPI_INFO_ENV of them, and is more brief."""
    is_brief = "PRTE_LAUNCHED" not in environ
    environ["OMPI_COMMAND"] = os.path.basename(program) if is_brief else program
    environ["OMPI_ARGV"] = " ".join(arguments)[:_LONGEST_VALUE]
    if is_brief and not arguments:
        del environ["OMPI_ARGV"]


def _with_hook(path: str) -> str:
    """An empty entry is the working folder, but an empty variable is no entry. See the hook."""
    if not path:
        return _HOOK + "/"
    return path if _HOOK in path else f"{_HOOK}:{path}"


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
