"""The process that talks to NVML for an agent. watcher.py is the other side.

It is a process because NVML can hang in the kernel, which would keep an agent from exiting. It is
the child of a task because a cgroup may hide that task's GPUs from all other processes.

Each byte on its standard input asks for a reading of every GPU. Xids are written as they come.
"""

import contextlib
import ctypes
import json
import os
import select
import time
from collections.abc import Callable
from typing import Any

import pynvml

from rankguard_launcher.model import hardware
from rankguard_launcher.system import gpus
from rankguard_launcher.system.gpus import Device

_XID_EVENTS, _REPAIR_FIELD, _WHOLE_GPU = 0x8, 230, 0xFFFFFFFF
_EVENTS_EVERY = 1.0  # the driver keeps them for us meanwhile
_MOST_AT_ONCE, _REPEAT_AFTER = 1000, 10.0  # one bad kernel can raise thousands


def main() -> None:
    try:
        devices = gpus.visible()
    except pynvml.NVMLError as error:
        _write(no_driver=str(error))
        return
    events, asked = _Events(devices), 0
    with contextlib.suppress(OSError):  # the agent is gone
        while True:
            questions = os.read(0, 4096) if select.select([0], (), (), _EVENTS_EVERY)[0] else None
            if questions == b"":
                return
            events.pass_on()  # first, since a GPU that has failed may hang the other calls
            if questions:
                asked += len(questions)
                _write(asked=asked, gpus=[_reading(one, events) for one in devices])


class _Events:
    def __init__(self, devices: list[Device]) -> None:
        self._set, self._told_at = _unless_error(pynvml.nvmlEventSetCreate), dict[object, float]()
        self._devices, self.watched = devices, set[int]()
        for number, handle in {one.number: one.handle for one in devices if one.handle}.items():
            with contextlib.suppress(pynvml.NVMLError):
                if self._set:
                    pynvml.nvmlDeviceRegisterEvents(handle, _XID_EVENTS, self._set)
                    self.watched.add(number)

    def pass_on(self) -> None:
        for _ in range(_MOST_AT_ONCE if self.watched else 0):
            if not (event := _unless_error(pynvml.nvmlEventSetWait_v2, self._set, 0)):
                return
            for device in [one for one in self._devices if _is_of(event, one)][:1]:
                self._tell(device, event.eventData)

    def _tell(self, device: Device, xid: int) -> None:
        now = time.monotonic()
        if now >= self._told_at.get((device.number, xid), 0):
            self._told_at[device.number, xid] = now + _REPEAT_AFTER
            repair = _repair(device) if hardware.needs_advice(xid) else None
            _write(xid=xid, number=device.number, uuid=device.uuid, repair=repair)


def _is_of(event: Any, device: Device) -> bool:
    """Another job may have another part of the same GPU."""
    if not device.handle or _address(event.device) != _address(device.handle):
        return False
    if device.part is device.handle or event.gpuInstanceId == _WHOLE_GPU:
        return True
    ours = _unless_error(pynvml.nvmlDeviceGetGpuInstanceId, device.part)
    return ours in (None, event.gpuInstanceId)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _reading(device: Device, events: _Events) -> dict[str, Any]:
    """As watcher.Gpu has it."""
    known = {"number": device.number, "uuid": device.uuid, "address": device.address}
    if device.error:
        return known | {"error": device.error}
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device.part).used
    except pynvml.NVMLError as error:
        known["error"], memory = error.value, None
    users = _unless_error(pynvml.nvmlDeviceGetComputeRunningProcesses, device.part)
    rates = _unless_error(pynvml.nvmlDeviceGetUtilizationRates, device.part)
    return known | {
        "name": os.fsdecode(_unless_error(pynvml.nvmlDeviceGetName, device.part) or ""),
        "has_events": device.number in events.watched,
        "repair": _repair(device),
        "throttling": _throttling(device),
        "memory": memory,
        "users": [(user.pid, user.usedGpuMemory or 0) for user in users or ()],
        "percent": rates and rates.gpu,
    }


def _repair(device: Device) -> int | None:
    """None before driver 570."""
    fields = _unless_error(pynvml.nvmlDeviceGetFieldValues, device.handle, [_REPAIR_FIELD])
    return fields[0].value.uiVal if fields and not fields[0].nvmlReturn else None


def _throttling(device: Device) -> int:
    """The call has been renamed, and drivers have one name or both."""
    for name in ("EventReasons", "ThrottleReasons"):
        call = getattr(pynvml, f"nvmlDeviceGetCurrentClocks{name}", None)
        if call and (reasons := _unless_error(call, device.handle)) is not None:
            return int(reasons)
    return 0


def _unless_error(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


def _write(**message: object) -> None:
    print(json.dumps(message), flush=True)
