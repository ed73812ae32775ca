"""Writes the versions and the GPUs to found.json.

This is a process of its own, so that the check itself never loads CUDA.
"""

import platform

import click  # noqa: F401 (a missing dependency shows here, and not in every case)
import torch
import torch.distributed as dist

import rankguard_launcher
from gpu.job import plan

found = {
    "rankguard": rankguard_launcher.__version__,
    "Python": platform.python_version(),
    "PyTorch": torch.__version__,
    "CUDA": torch.version.cuda,
    "NCCL": None,
    "gpus": [],
}
if torch.version.cuda and torch.cuda.is_available():
    for index in range(min(torch.cuda.device_count(), plan.RANKS)):
        gpu = torch.cuda.get_device_properties(index)
        found["gpus"].append({"name": gpu.name, "uuid": str(gpu.uuid)})
    if dist.is_available() and dist.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
plan.write_note("found.json", **found)
