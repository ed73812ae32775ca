"""One look at a host's GPUs: before it is used as a spare, or for `doctor`."""

import json
import os
import subprocess

from rankguard_launcher.model import hardware, text
from rankguard_launcher.observe.hardware.watcher import COMMAND, Gpu, Watcher
from rankguard_launcher.system import gpus
from rankguard_launcher.system.runtime import Runtime

WAIT = 30.0
SILENT = f"NVIDIA's driver did not answer within {text.duration(WAIT)}"


async def faults(runtime: Runtime) -> list[str]:
    if not gpus.has_driver():
        return []
    watcher = Watcher(runtime)
    await watcher.start(os.environ)
    is_silent = not (await watcher.look(WAIT) or watcher.is_gone)
    await watcher.stop()
    events = (event for gpu in watcher.gpus for event in gpu.conditions())
    found = [f"{event.device} {event.what}" for event in events if event.kind == hardware.FAULT]
    return [SILENT] if is_silent else found


def read_now() -> list[Gpu] | str:
    """With no loop. It gives NVML's words if that finds no driver. Raises TimeoutError."""
    if not gpus.has_driver():
        return []
    process = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        output, _ = process.communicate(b"?", WAIT)
    except subprocess.TimeoutExpired:
        process.kill()  # and not waited for, since it may be stuck in the driver
        raise TimeoutError from None
    *_, last = [{}, *map(json.loads, output.splitlines())]
    return [Gpu(**gpu) for gpu in last["gpus"]] if "gpus" in last else str(last.get("no_driver"))
