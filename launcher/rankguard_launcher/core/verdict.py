"""How a job ended. The exit code, summary, record and tracker are all views of this."""

from typing import NamedTuple

from rankguard_launcher.protocol import Cause

TASK_FAILED, BATCH_FAILED, RANK_DIED = "task-failed", "batch-failed", "rank-died"
STOP_FAILED, NODE_LOST, PROBE_FAILED = "stop-failed", "node-lost", "probe-failed"
STALL, DEADLINE, SETUP_FAILED = "stall", "deadline", "setup-failed"
SIGNAL, NOTICE = "signal", "notice"

MAX_CAUSES = 100
_PRIORITY = {PROBE_FAILED: 0, STALL: 1, STOP_FAILED: 2}


class Verdict(NamedTuple):
    code: int
    causes: tuple[Cause, ...] = ()
    omitted: int = 0  # causes past MAX_CAUSES
    fates: tuple[tuple[str, list[int]], ...] = ()  # what became of which ranks
    left: tuple[str, ...] = ()
    in_doubt: tuple[str, ...] = ()  # files that were not removed

    @property
    def status(self) -> str:
        if not self.causes:
            return "FINISHED"
        return "KILLED" if self.causes[0].kind in (SIGNAL, NOTICE) else "FAILED"


class Ledger:
    """Causes in the order they came; among those of one instant, in order of priority."""

    def __init__(self) -> None:
        self.causes: list[Cause] = []
        self.omitted = 0
        self.own_status = 0  # the task's, or that of the rank that stands in for it
        self._settled = 0

    def add(self, cause: Cause) -> None:
        if len(self.causes) < MAX_CAUSES:
            self.causes.append(cause)
        else:
            self.omitted += 1

    def has(self, *kinds: str) -> bool:
        return any(cause.kind in kinds for cause in self.causes)

    def settle(self) -> None:
        fresh = self.causes[self._settled :]
        self.causes[self._settled :] = sorted(fresh, key=lambda c: _PRIORITY.get(c.kind, 3))
        self._settled = len(self.causes)

    def verdict(self) -> Verdict:
        code = self.own_status or (self.causes[0].code if self.causes else 0)
        return Verdict(code, tuple(self.causes), self.omitted)
