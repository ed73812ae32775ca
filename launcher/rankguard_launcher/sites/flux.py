"""Flux, as a scheduler. A batch script is in no job of its own instance, but in the one around."""

import os

from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime

NAME = "Flux"


def job_id() -> str | None:
    return os.environ.get("FLUX_JOB_ID") or os.environ.get("FLUX_ENCLOSING_ID")


async def time_left(runtime: Runtime, job: str) -> float | str:
    """Flux finds the job itself. It says 0 of one that has ended, and 136 years for no limit."""
    found = await short_command.find(runtime, ["flux", "job", "timeleft"], r"^([0-9]+)$")
    if isinstance(found, str):
        return found
    return int(found[1]) or f"Flux job {job} is not running"
