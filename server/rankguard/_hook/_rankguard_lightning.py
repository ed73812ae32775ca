"""Keeps torchrun's variables from hiding the real launcher from Lightning.

Lightning looks for torchrun first. Having found it, it does not save and requeue on Slurm's signal,
and does not start ranks of its own. The variables stay, since the script may read them too.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}
_OF_A_RANK = ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def install() -> None:
    for name in _CONNECTORS:
        sys.modules["_rankguard_watch"].adapt(name, _adapt)


def _adapt(module: "Any") -> None:
    connector, slurm = getattr(module, _CONNECTORS[module.__name__]), module.SLURMEnvironment
    choose = connector._choose_and_init_cluster_environment
    _, _, role, rank, size = os.environ["_RANKGUARD_JOB"].split()
    job = os.environ["RANKGUARD_JOB_ID"]

    def _choose_and_init_cluster_environment(self: "Any") -> "Any":
        try:
            is_ours = os.environ.get("TORCHELASTIC_RUN_ID") == job
            if is_ours and self._cluster_environment_flag is None:
                devices, nodes = len(self._parallel_devices), self._num_nodes_flag
                if size == "1" and devices * nodes > 1:  # it means to start the other ranks itself
                    _withdraw_variables()
                elif _is_slurms_task(rank, size) and slurm.detect():
                    environment = slurm()
                    if devices * nodes == int(size):  # which is all that torchrun's would ask
                        environment.validate_settings(devices, nodes)
                    return environment
        except Exception:  # a launch that Lightning refuses as Slurm's still runs as torchrun's
            pass
        return choose(self)

    if role == "each":
        connector._choose_and_init_cluster_environment = _choose_and_init_cluster_environment


def _withdraw_variables() -> None:
    import json

    given = json.loads(os.environ["_RANKGUARD_OUTER"])
    for name in _OF_A_RANK:
        if name in given and given[name] == os.environ.get(name):
            del os.environ[name]


def _is_slurms_task(rank: str, size: str) -> bool:
    """Below an mpirun, Slurm's variables are stale, though on some ranks they may look right."""
    if size != "1" and ("OMPI_COMM_WORLD_RANK" in os.environ or "MPI_LOCALRANKID" in os.environ):
        return False
    return (os.environ.get("SLURM_PROCID"), os.environ.get("SLURM_NTASKS")) == (rank, size)
