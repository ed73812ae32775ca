"""Failed batches. One fails the job unless it both drains and is looked at within the grace.

The three facts come from different processes, in any order.
"""

from math import inf

from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.model.verdict import BATCH_FAILED

_REMEMBERED = 64  # settled failures whose error the task may yet let out


class FailedBatch:
    def __init__(self, name: str) -> None:
        self._name = name
        self.cause: Cause | None = None
        self.failed_at = inf
        self.drained = self.seen = self.blamed = False

    def blame(self) -> Cause:
        assert self.cause
        self.blamed = True
        if not self.drained:
            hint = "The other ranks did not finish the batch. They may have waited for this rank."
        elif not self.seen:
            hint = "The task never looked at its result."
        elif is_of_a_pool(self._name):  # an executor raises the function's own exception
            hint = "The task did not catch this error."
        else:
            hint = "The task did not catch the BatchError."
        return self.cause.replace(hint=hint)


class Batches:
    def __init__(self) -> None:
        self._open: dict[str, FailedBatch] = {}
        self._settled: dict[str, FailedBatch] = {}

    @property
    def failed_at(self) -> float:
        """When the oldest failure came that could still fail the job."""
        return min((batch.failed_at for batch in self.unsettled()), default=inf)

    def get(self, name: str) -> FailedBatch:
        return self._settled.get(name) or self._open.setdefault(name, FailedBatch(name))

    def fail(self, name: str, rank: int, host: str, traceback: str, now: float) -> bool:
        """True if this is the batch's first exception."""
        batch = self.get(name)
        if batch.cause:
            return False
        headline = _exception_line(traceback)
        batch.cause = Cause(BATCH_FAILED, 1, f"a batch raised {headline}", rank, host, traceback)
        batch.failed_at = now
        return True

    def unsettled(self) -> list[FailedBatch]:
        """The failures that could still fail the job, oldest first."""
        for name, batch in list(self._open.items()):
            if batch.cause and (batch.blamed or (batch.drained and batch.seen)):
                self._settled[name] = self._open.pop(name)
        while len(self._settled) > _REMEMBERED:
            del self._settled[next(iter(self._settled))]
        return [batch for batch in self._open.values() if batch.cause]


def is_of_a_pool(name: str | None) -> bool:
    """An item of `map`, or an executor's call. It has no other ranks to wait for."""
    return ".-" in (name or "")


def _exception_line(traceback: str) -> str:
    """The line that names the last exception: the first one after the last frame."""
    lines = traceback.rstrip().split("\n")
    frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
    tail = lines[frames[-1] :] if frames else lines[-1:]
    return next((line for line in tail if not line.startswith(" ")), lines[-1])[:300]
