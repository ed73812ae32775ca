"""What a host that is not the hub does with its copy of the job's record."""

import contextlib
from typing import Any

from rankguard_launcher.drivers import without_hub
from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.host import Host
from rankguard_launcher.sinks import store
from rankguard_launcher.system import background
from rankguard_launcher.system.runtime import Runtime

_FILE_WAIT = 2.0


async def finish(runtime: Runtime, host: Host, copy: dict[str, Any], signum: int) -> None:
    """There is no hub, and none will follow."""
    assert host.state
    (causes, code), job = host.state.run["verdict"], copy["job"]
    if causes:
        cause = p.Cause(*causes[0])
    elif signum:
        cause = p.Cause(v.SIGNAL, 128 + signum, f"received {text.signal_name(signum)}")
    else:
        why = "its rankguard was lost, and too few hosts answered to choose another first host"
        cause = p.Cause(v.NODE_LOST, codes.LOST, why, None, host.hub_host)
    if folder := host.settings.state_dir:  # which may not be the hub's
        job = job | {"records": [store.path(folder, job["id"], store.RECORD), *job["records"][1:]]}
    if not await without_hub.hub_goes_on(runtime, job, bool(causes), copy["record"]):
        await without_hub.finish(runtime, job, cause, code or cause.code, copy=copy["record"])


async def update_own(runtime: Runtime, settings: Settings, copy: dict[str, Any]) -> None:
    """This host has been the hub. If its state folder is its own, the record there is stale."""

    def write(folder: str) -> None:
        path = store.path(folder, record["id"], store.RECORD)
        if not store.load(path).get("finished_at"):
            store.save(store.destination(path), record)

    record, folder = copy.get("record", {}), settings.state_dir
    if folder and record.get("finished_at"):
        with contextlib.suppress(OSError, ValueError):
            await background.call(runtime.loop, lambda: write(folder), _FILE_WAIT)
