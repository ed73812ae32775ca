"""What rankguard asks of a batch scheduler. One that can requeue a job also has `requeue`.

Each is one module beside this, with the names of `Scheduler`, and one entry in `_KNOWN`. A job's
variables can outlive it, so none gives a time limit unless it knows that the job still runs.
Launchers are another matter, and are rows in placement.py and launchoptions.py.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

from rankguard_launcher.sites import flux, gridengine, lsf, pbs, slurm
from rankguard_launcher.system.runtime import Runtime


class Scheduler(Protocol):
    NAME: str

    def job_id(self) -> str | None:
        """None outside its jobs."""

    async def time_left(self, runtime: Runtime, job: str) -> float | str:
        """The seconds to the job's time limit, or why they are unknown."""


# Slurm may set PBS's variables too, and Flux often runs within another's job.
_KNOWN: list[Scheduler] = [slurm, flux, pbs, lsf, gridengine]


def current() -> Scheduler:
    """Outside any job it is the first, since `srun` may be about to make one."""
    return next((scheduler for scheduler in _KNOWN if scheduler.job_id()), _KNOWN[0])


def record_fields(slurm_job: str | None = None) -> dict[str, str | None]:
    """`slurm_job` is one that a rank has told us of."""
    found = slurm if slurm_job else current()
    job = slurm_job or found.job_id()
    return {
        "slurm_job": slurm_job or slurm.job_id(),
        "slurm_array_task": slurm.array_task(),
        "scheduler": found.NAME if job else None,
        "scheduler_job": job or None,
    }


async def time_left(runtime: Runtime, name: str | None, job: str | None) -> float | str:
    for scheduler in _KNOWN:
        if job and name == scheduler.NAME:
            return await scheduler.time_left(runtime, job)
    return f"this is not a Slurm job, nor one of {', '.join(other.NAME for other in _KNOWN[1:])}"


async def requeue(
    runtime: Runtime,
    most: int,
    left_early: bool,
    await_others: Callable[[], Awaitable[bool]],
    bad_hosts: list[str],
) -> None:
    """slurm.py's says what these mean."""
    found = current()
    if found.job_id() and (its_own := getattr(found, "requeue", None)):
        await its_own(runtime, most, left_early, await_others, bad_hosts)
    else:
        names = " or ".join(one.NAME for one in _KNOWN if hasattr(one, "requeue"))
        runtime.say(f"cannot requeue: this is not a {names} batch job")
