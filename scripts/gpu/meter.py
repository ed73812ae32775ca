"""NVML's view of the GPUs that the ranks use. NVML makes no CUDA context of its own."""

import os
from typing import NamedTuple

import pynvml


class NoMeter(Exception):
    pass


class Reading(NamedTuple):
    """Sums over the GPUs. None where the driver does not tell."""

    mebibytes: int | None
    contexts: int | None  # only a count, since in a container NVML's pids may be the host's


class Meter:
    def __init__(self, uuids):
        try:
            pynvml.nvmlInit()
            self.driver = os.fsdecode(pynvml.nvmlSystemGetDriverVersion())
            self._gpus = [_handle(uuid) for uuid in uuids]
        except pynvml.NVMLError as error:
            raise NoMeter(str(error)) from None

    def read(self):
        return Reading(
            self._sum(lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used >> 20),
            self._sum(lambda gpu: len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))),
        )

    def _sum(self, ask):
        try:
            return sum(map(ask, self._gpus))
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
            return None


def _handle(uuid):
    """PyTorch gives the UUID without NVML's prefix."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode())
    except pynvml.NVMLError_NotFound:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}".encode())
