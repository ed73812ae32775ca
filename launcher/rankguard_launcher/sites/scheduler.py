"""What rankguard asks of a batch scheduler.

Each is one module beside this, with the functions of `Scheduler`, and one entry in `_KNOWN`: PBS
would be pbs.py. Launchers are another matter, and are rows in placement.py and launchoptions.py.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol

from rankguard_launcher.sites import slurm
from rankguard_launcher.system.runtime import Runtime


class Scheduler(Protocol):
    def job_id(self) -> str | None:
        """None outside its jobs."""

    def array_task(self) -> str | None: ...

    async def time_left(self, runtime: Runtime, job: str | None) -> float | str:
        """The seconds to the job's time limit, or why they are unknown."""

    async def requeue(
        self,
        runtime: Runtime,
        most: int,
        left_early: bool,
        await_others: Callable[[], Awaitable[bool]],
        bad_hosts: list[str],
    ) -> None:
        """That ends every step of the job, so `await_others` comes first. It says if it waited."""


_KNOWN: list[Scheduler] = [slurm]


def current() -> Scheduler:
    """Outside any job it is the first, since `srun` may be about to make one."""
    return next((scheduler for scheduler in _KNOWN if scheduler.job_id()), _KNOWN[0])
