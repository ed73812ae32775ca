"""--on-restart and --on-exit. All that a hook learns of the job is in variables and the record."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from rankguard._wire import memfd
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.model.settings import HOOK_VARIABLE
from rankguard_launcher.sinks import summary
from rankguard_launcher.sites import placement
from rankguard_launcher.system import background, short_command
from rankguard_launcher.system.runtime import Runtime

_LINES_SHOWN, _CLAIM_WAIT = 100, 5.0

Json = dict[str, Any]


async def run(
    runtime: Runtime,
    name: str,
    job: Json,
    record: Json,
    path: str,
    code: int,
    is_called_off: Callable[[], object] = bool,
) -> None:
    """`job` is as the hub tells every agent. `path` is empty if the record could not be saved."""
    flag, timeout = "--" + name.replace("_", "-"), job["hooks"]["hook_timeout"]
    argv = ["/bin/sh", "-c", job["hooks"][name]]
    environ = _environ(job, record, path, code) | {HOOK_VARIABLE: flag[2:]}
    status, output = await short_command.run(
        runtime, argv, environ, timeout, _LINES_SHOWN, is_called_off
    )
    for line in output.splitlines():
        runtime.say(f"{flag}: {text.printable(line)}")
    if status is None:
        runtime.say(f"{flag} was ended after {text.duration(timeout)}")
    elif status:
        runtime.say(f"{flag} failed with {status if status > 0 else 128 - status}")


async def on_exit(runtime: Runtime, job: Json, record: Json, path: str) -> None:
    """Unless another has run it: the hub, its guard and the deputy may each see the job end."""

    def claim() -> None:
        os.close(os.open(job["hooks"]["claim"] or "", os.O_CREAT | os.O_EXCL, 0o600))

    with contextlib.suppress(OSError):  # in doubt it runs: to tell twice is better than not to
        try:
            await background.call(runtime.loop, claim, _CLAIM_WAIT)
        except FileExistsError:
            return
    await run(runtime, "on_exit", job, record, path, record["exit_code"])


def _environ(job: Json, record: Json, path: str, code: int) -> dict[str, str]:
    if not path:
        os.write(file := memfd.create("rankguard-record"), json.dumps(record).encode())
        path = f"/proc/{os.getpid()}/fd/{file}"
    words = f"job {job['id']} {'restarts' if record['status'] == 'RUNNING' else record['status']}"
    if cause := record.get("cause"):
        first = Cause(cause["kind"], code, cause["message"], cause["rank"], cause["host"])
        words += f" with exit code {code}: {summary.headline(first)}"
    environ = placement.without_world(os.environ)
    return environ | {
        "RANKGUARD_RECORD": path,
        "RANKGUARD_EXIT_CODE": str(code),
        "RANKGUARD_SUMMARY": words[:2000],
        "RANKGUARD_JOB_ID": job["id"],
        "RANKGUARD_ATTEMPT": str(job["attempt"]),
    }
