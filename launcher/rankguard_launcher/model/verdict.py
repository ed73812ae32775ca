"""How a job ended. The exit code, summary, record and tracker are all views of this."""

import re

from rankguard_launcher.model import hardware
from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import Cause, HardwareEvent

TASK_FAILED, BATCH_FAILED, RANK_DIED = "task-failed", "batch-failed", "rank-died"
STOP_FAILED, NODE_LOST, PROBE_FAILED = "stop-failed", "node-lost", "probe-failed"
STALL, DEADLINE, SETUP_FAILED = "stall", "deadline", "setup-failed"
SIGNAL, NOTICE, OUTPUT_FAILED = "signal", "notice", "output-failed"

OF_HOSTS = (NODE_LOST, PROBE_FAILED)  # these are no fault of the program's
_NEVER_HARDWARE = (SIGNAL, NOTICE, SETUP_FAILED, OUTPUT_FAILED)
MAX_CAUSES = 100
_PRIORITY = {PROBE_FAILED: 0, STALL: 1, STOP_FAILED: 2}
Fates = tuple[tuple[str, list[int]], ...]  # what became of which ranks


class Verdict(Data):
    code: int
    causes: tuple[Cause, ...] = ()
    omitted: int = 0  # causes past MAX_CAUSES
    fates: Fates = ()
    left: tuple[str, ...] = ()
    in_doubt: tuple[str, ...] = ()  # files that were not removed
    ended: tuple[str, ...] = ()  # processes that a command had left running, and that we ended
    gpus_are_well: bool = False  # all were asked after a failure, and none reported anything

    @property
    def status(self) -> str:
        if not self.causes:
            return "FINISHED"
        return "KILLED" if self.causes[0].kind in (SIGNAL, NOTICE) else "FAILED"


class Findings:
    """Causes in the order they came; among those of one instant, in order of priority."""

    def __init__(self) -> None:
        self.causes: list[Cause] = []
        self.omitted = 0
        self.own_status = 0  # the task's, or that of the rank that stands in for it
        self.left: list[str] = []  # processes that may still run
        self.stuck: list[str] = []  # processes that were killed, and have yet to exit
        self.hardware: dict[tuple[int, str, str], HardwareEvent] = {}  # by rank, device and words
        self.all_gpus_answered = False
        self.has_outlived_an_event = False  # which is then no longer in `hardware`
        self.in_doubt: dict[str | None, tuple[str, ...]] = {}  # files that stay, by host
        self.ended: list[str] = []
        self._settled = 0

    def add(self, cause: Cause) -> None:
        if len(self.causes) < MAX_CAUSES:
            self.causes.append(cause)
        else:
            self.omitted += 1

    def precede(self, cause: Cause) -> None:
        """Put in front the cause that those so far have followed from."""
        self.causes.insert(0, cause)
        self._settled += 1
        self.omitted += len(self.causes[MAX_CAUSES:])
        del self.causes[MAX_CAUSES:]

    def has(self, *kinds: str) -> bool:
        return any(cause.kind in kinds for cause in self.causes)

    @property
    def hardware_faults(self) -> dict[int, HardwareEvent]:
        """By the rank that told of each: the faults that can explain the failure."""
        if not self.causes or self.causes[0].kind in _NEVER_HARDWARE:
            return {}
        events = reversed(self.hardware.items())  # so each rank's first one stays
        return {rank: event for (rank, _, _), event in events if event.kind == hardware.FAULT}

    def settle(self) -> None:
        fresh = self.causes[self._settled :]
        self.causes[self._settled :] = sorted(fresh, key=lambda c: _PRIORITY.get(c.kind, 3))
        self._settled = len(self.causes)

    def verdict(self, early: Cause | None = None, fates: Fates = ()) -> Verdict:
        """The only place where one is made. `early` is the cause of a job that has no other."""
        causes = tuple(self.causes or filter(None, [early]))
        code = self.own_status or (causes[0].code if causes else 0)
        files = [f"{path} on {host}" for host, paths in self.in_doubt.items() for path in paths]
        lists = (*self.left, *self.stuck), tuple(files), tuple(self.ended)
        may_be_hardware = bool(causes) and causes[0].kind not in _NEVER_HARDWARE
        if may_be_hardware and self.hardware:
            causes = self._with_hardware(causes[0]), *causes[1:]
        were_silent = not (self.hardware or self.has_outlived_an_event)
        gpus_are_well = may_be_hardware and self.all_gpus_answered and were_silent
        return Verdict(code, causes, self.omitted, fates, *lists, gpus_are_well)

    def _with_hardware(self, cause: Cause) -> Cause:
        events = self.hardware.values()
        message = f"{cause.message}. {hardware.explain(events)}"
        advice = hardware.advice(events)
        hint = advice if hardware.says_fault(message) else f"{cause.hint} {advice}".strip()
        return cause.replace(message=message, hint=hint)


def of_lost_hub(cause: Cause, code: int = 0) -> Verdict:
    """For whoever must end a job with only the first cause and the code to go by."""
    findings = Findings()
    findings.add(cause)
    findings.own_status = code
    return findings.verdict()


def error_of(kind: str, rank: int | None, message: str) -> object:
    """What is equal when a rank fails in the same way again. None if it is a host's fault."""
    if rank is None or kind in OF_HOSTS:
        return None
    return kind, rank, re.sub(r"0x[0-9a-f]+|[0-9]+", "", message)
