"""The GPUs that this process may use, through NVML, which makes no CUDA context.

Any call into NVML may hang for as long as the driver does. So no agent makes one.
"""

import _ctypes
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

_LIBRARY = "libnvidia-ml.so.1"
_OF_THE_HOST = "/proc/driver/nvidia/gpus"
_NOT_OURS = (2, 4, 6)  # NVML's errors: an invalid argument, no permission, not found


class Device(NamedTuple):
    number: int  # as nvidia-smi has it outside the job
    handle: Any = None  # of the whole GPU
    part: Any = None  # of the MIG device, or else the same
    error: int = 0  # NVML's, if there is no handle
    uuid: str = ""
    address: str = ""  # on the PCI bus


def has_driver() -> bool:
    try:
        _ctypes.dlclose(_ctypes.dlopen(_LIBRARY))
    except OSError:
        return False
    return True


def visible() -> list[Device]:
    """In CUDA's order. Raises NVMLError if there is no driver."""
    import pynvml

    pynvml.nvmlInit()
    everything = [_by_index(index) for index in range(pynvml.nvmlDeviceGetCount())]
    everything = [device for device in everything if device.error not in _NOT_OURS]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = everything if listed is None else list(_named(listed, everything))
    addresses = sorted(os.listdir(_OF_THE_HOST)) if os.path.isdir(_OF_THE_HOST) else []
    # In a cgroup, NVML numbers only the GPUs that it may open.
    return [
        one._replace(number=addresses.index(one.address)) if one.address in addresses else one
        for one in chosen
    ]


def count() -> int:
    import pynvml

    try:
        devices = visible()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
    return len(devices)


def _by_index(index: int) -> Device:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        address = os.fsdecode(pynvml.nvmlDeviceGetPciInfo(handle).busId).lower()[-12:]
        uuid = os.fsdecode(pynvml.nvmlDeviceGetUUID(handle))
    except pynvml.NVMLError as error:
        return Device(index, error=error.value)
    return Device(index, handle, handle, 0, uuid, address)


def _named(listed: str, everything: list[Device]) -> Iterator[Device]:
    """Numbers, UUIDs or their beginnings, and MIG names. CUDA stops at a name that is unknown."""
    nameless = [device for device in everything if device.error]  # a lost GPU tells no UUID
    for word in map(str.strip, listed.split(",")):
        if word.isdecimal():
            found = everything[int(word) : int(word) + 1]
        elif word.startswith("GPU-"):
            found = [device for device in everything if device.uuid.startswith(word)]
        else:
            found = _mig_device(word, everything) if word.startswith("MIG-") else []
        if not found and nameless and word.startswith(("GPU-", "MIG-")):
            found = [nameless.pop(0)]
        if not found:
            return
        yield found[0]


def _mig_device(name: str, everything: list[Device]) -> list[Device]:
    import pynvml

    try:
        part = pynvml.nvmlDeviceGetHandleByUUID(os.fsencode(name))
        whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part)
        uuid = os.fsdecode(pynvml.nvmlDeviceGetUUID(whole))
    except pynvml.NVMLError:
        return []
    return [device._replace(part=part) for device in everything if device.uuid == uuid]
