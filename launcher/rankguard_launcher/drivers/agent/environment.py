"""The variables that this rank's children start with."""

import os
from collections.abc import Mapping
from typing import Any

import rankguard
from rankguard._wire.job import VARIABLE
from rankguard_launcher.sites import placement

_HOOK = os.path.join(os.path.dirname(rankguard.__file__), "_hook")
_LONGEST_VALUE = 32_000  # in characters: exec takes 128 KiB for one variable
_THIS_JOB_ONLY = [
    "RANKGUARD_" + name
    for name in (
        *("EACH", "REPORT", "MLFLOW", "REQUEUE", "MAX_RESTARTS", "LABEL", "SHOW_RANKS"),
        *("RESTART_DELAY", "NO_RESTART_ON", "MAX_FAILED_STARTS", "MIN_NODES", "WARM"),
        *("ON_RESTART", "ON_EXIT", "SERVER", "LEADER", "FOLLOWER", "STOP_HELPER"),
        *("WANDB", "METRICS", "CONFIG", "BIND", "HOLD"),
        *("SPARE", "RESTART_WINDOW", "CHECKPOINT_DIR", "TRACE_MPI"),
        *("NNODES", "NPROC_PER_NODE", "NODE_RANK", "RDZV_ENDPOINT", "RDZV_ID"),
    )
]


class Environment:
    def __init__(
        self, given: Mapping[str, str], job: dict[str, Any], place: placement.Place, at: str
    ) -> None:
        """`given` is the task's. `at` is the address and token of the supervisor's socket."""
        self.base = {**given, "PYTHONPATH": _with_hook(given.get("PYTHONPATH", ""))}
        self.shared = {"RANKGUARD_JOB_ID": job["id"], "RANKGUARD_ATTEMPT": str(job["attempt"])}
        self.shared |= job["exported"]
        self.of_rank: dict[str, str] = {}  # only for the rank's own process
        self._place, self._at = place, at

    def in_world(self) -> dict[str, str]:
        return self.base | self.shared | self.of_rank

    def outside_world(self) -> dict[str, str]:
        environ = placement.without_world(self.base | self.shared)
        if self._place.size == 1 and self.base.get("SLURM_PROCID") == "0":
            environ["SLURM_PROCID"] = "0"  # true of the task too, and frameworks count on it
        return environ

    def seal(self, environ: dict[str, str], role: str) -> None:
        """Last of all, once the relays have changed it."""
        environ[VARIABLE] = f"{self._at} {role} {self._place.rank} {self._place.size}"
        ours = [*self.shared, *self.of_rank, *_THIS_JOB_ONLY]
        placement.mark_as_outer(environ, [name for name in ours if "KEY" not in name])


def name_command(environ: dict[str, str], program: str, *arguments: str) -> None:
    """Open MPI has put ours in these. Version 4 makes MPI_INFO_ENV of them, and is more brief."""
    if "OMPI_COMMAND" not in environ:
        return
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
