"""Whether the GPU memory of an attempt whose processes are gone is free again.

Other jobs may use the same GPU, so the total in use says little. Memory is still this job's if the
driver lists it for one of the job's processes, or if no process accounts for it.
"""

from collections.abc import Container, Sequence
from typing import Protocol

from rankguard_launcher.rules.ending.ending import DEATH_WAIT

WAIT = DEATH_WAIT
_NOISE = 512 << 20  # the driver's own use varies by less than one CUDA context's


class Reading(Protocol):
    @property
    def memory(self) -> int | None: ...  # bytes in use
    @property
    def users(self) -> Sequence[Sequence[int]]: ...  # each one's pid and bytes


def still_held(before: Reading, now: Reading, dead: Container[int]) -> int:
    """In bytes. `before` is from the job's start, and `dead` has the pids that were the job's."""
    listed = sum(size for pid, size in now.users if pid in dead)
    growth = _unowned(now) - _unowned(before) if before.memory is not None else 0
    return listed + (growth if growth > _NOISE else 0)


def _unowned(reading: Reading) -> int:
    return max((reading.memory or 0) - sum(size for _, size in reading.users), 0)
