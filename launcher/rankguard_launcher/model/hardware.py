"""What the reports of GPUs and network ports mean, and the words for them."""

from collections.abc import Collection

from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import HardwareEvent

# The kinds of event, the gravest first, each with the sentence that follows it.
FAULT, TRANSIENT, BUG, UNCLEAR, HARMLESS = "fault", "transient fault", "bug", "unclear", "harmless"
_MEANINGS = {
    FAULT: "This is a hardware fault.",
    TRANSIENT: "This is a transient hardware fault, which a restart clears.",
    BUG: "This is a bug in the program, and not a hardware fault.",
    UNCLEAR: "That does not show whether the hardware or the program is at fault.",
    HARMLESS: "This is not a hardware fault.",
}
_ADVICE = {
    TRANSIENT: "Run the job again.",
    BUG: "Look for an index that is out of range. CUDA_LAUNCH_BLOCKING=1 shows the line.",
    UNCLEAR: "Look in dmesg on {hosts} for more from the driver.",
    FAULT: "Keep the next job off {hosts}, and tell the administrators.",
}
NO_FAULT = "the job's GPUs reported no fault"
_MOST_TOLD = 3

CANCELLED_WORK = 45  # our own KILL can cause this one
_CONTEXT_TIMEOUT = 109  # either a kernel that never ends, or a GPU that has hung
_REPAIRED = (63, 92)  # the GPU has corrected its own memory
_XIDS = {
    13: (BUG, "ran a kernel that raised an exception, such as an address out of range"),
    31: (BUG, "ran a kernel that accessed an illegal memory address"),
    43: (BUG, "stopped a process after a fault in its kernel"),
    68: (BUG, "had an exception in its video decoder"),
    CANCELLED_WORK: (HARMLESS, "cancelled the work of a process that was ending"),
    48: (FAULT, "had a memory error that it could not correct"),
    64: (FAULT, "failed to retire a bad part of its memory"),
    74: (FAULT, "had an NVLink error"),
    79: (FAULT, "fell off the bus"),
    94: (TRANSIENT, "had a memory error that ended one process"),
    95: (FAULT, "had a memory error that it could not contain"),
    119: (FAULT, "got no answer from its firmware"),
    120: (FAULT, "had an error in its firmware"),
    140: (FAULT, "had a memory error from which it could not recover"),
}
_REPAIRS = {  # by NVML's recovery action
    1: "needs to be reset",
    2: "needs its host to be rebooted",
    3: "needs its traffic with other GPUs to be stopped",
    4: "needs to be drained and reset",
}
_THROTTLING = {  # by NVML's bit. The first that is set is the most telling
    0x40 | 0x20: "is throttled because it is too hot",
    0x80: "is throttled by its power supply",
    0x8: "is throttled by its hardware, for heat or for power",
}


def needs_advice(xid: int) -> bool:
    """Whether its meaning depends on the repair that the driver asks for."""
    return xid not in _XIDS and xid not in _REPAIRED


def of_xid(xid: int, repair: int | None) -> tuple[str, str] | None:
    """The kind and the words. `repair` is NVML's recovery action, if the driver has one."""
    if xid in _REPAIRED:
        return None
    kind, what = _XIDS.get(xid, (FAULT if repair else UNCLEAR, "reported an error"))
    if xid == _CONTEXT_TIMEOUT:
        kind, what = BUG if repair == 0 else kind, "could not interrupt a running kernel in time"
    reason = f", and {of_repair(repair)}" if repair and xid not in _XIDS else ""
    return kind, f"{what} (Xid {xid}){reason}"


def of_repair(repair: int) -> str:
    return _REPAIRS.get(repair, f"needs repair (NVML's recovery action {repair})")


def of_throttling(reasons: int) -> str:
    """Empty for the reasons that are normal, such as being idle or at the power limit."""
    return next((words for bits, words in _THROTTLING.items() if reasons & bits), "")


def explain(events: Collection[HardwareEvent]) -> str:
    """Only the gravest are told, since one fault brings lesser ones with it."""
    kind = _gravest(events)
    by_device: dict[tuple[str, str], str] = {}
    for event in sorted(events, key=lambda event: event.xid is None):  # an Xid says the most
        if event.kind == kind:
            by_device.setdefault((event.device, event.host), event.what)
    told = [f"{device} on {host} {what}." for (device, host), what in by_device.items()]
    if more := len(told[_MOST_TOLD:]):
        told[_MOST_TOLD:] = [f"The record has {text.count(more, 'more device')}."]
    return " ".join([*told, _MEANINGS[kind]])


def advice(events: Collection[HardwareEvent]) -> str:
    kind = _gravest(events)
    hosts = sorted({event.host for event in events if event.kind == kind})
    return _ADVICE.get(kind, "").format(hosts=text.some(hosts))


def _gravest(events: Collection[HardwareEvent]) -> str:
    return next(kind for kind in _MEANINGS if any(event.kind == kind for event in events))


def says_fault(message: str) -> bool:
    """Whether a cause's message puts it down to the hardware."""
    return message.endswith((_MEANINGS[FAULT], _MEANINGS[TRANSIENT]))
