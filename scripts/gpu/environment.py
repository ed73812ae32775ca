"""The variables that jobs start with: this checkout's code, loopback, and no outer settings."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_DROPPED = (  # by how the name begins
    *("RANKGUARD_", "_RANKGUARD_", "TLLM_"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "PET_", "TORCHELASTIC_"),
    *("SLURM_", "PMI", "OMPI_", "NCCL_", "TORCH_NCCL_", "GLOO_"),
)


def variables(folder, on_gpu):
    environ = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
    path = [str(CHECKOUT / part) for part in ("launcher", "server", "scripts")]
    environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [*path, environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",  # as torchrun sets it
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if not on_gpu:
        return environ | {"CUDA_VISIBLE_DEVICES": ""}
    return environ | {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": str(folder / "nccl.%p.log"),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for equal results on any stream
        # After a timeout, PyTorch waits four times this long before it aborts: 60 s by default.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000",
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "flight-recorder."),
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": str(folder / "flight-recorder."),  # its older name
    }
