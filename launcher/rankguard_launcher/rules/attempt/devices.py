"""What the hardware has reported. It explains a failure, and never ends an attempt.

An event belongs to a failure unless the job went on well after it. A GPU that the job never uses
may fail, and a link may drop and come back, days before an error that has nothing to do with it.
"""

from math import inf

from rankguard_launcher.model import hardware
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.attempt.state import State

# Ranks go on queueing work for a GPU that has failed, and then print their errors.
_OUTLIVED_AFTER = 60.0


def note_event(attempt: State, rank: int, event: p.HardwareEvent) -> None:
    event, key = event.replace(host=attempt.roster.host(rank)), (rank, event.device, event.what)
    attempt.findings.hardware[key], attempt.hardware_at[key] = event, attempt.now
    is_news = event.kind == hardware.FAULT and "hardware" not in attempt.troubles
    if is_news and attempt.shutdown_by == inf and not attempt.is_ending:
        attempt.troubles.add("hardware")
        attempt.order(p.Say(hardware.explain([event])))


def note_answer(attempt: State, rank: int, _: p.GpusAnswered) -> None:
    attempt.gpus_answered.add(rank)
    attempt.findings.all_gpus_answered = len(attempt.gpus_answered) == attempt.roster.size


def forget_outlived(attempt: State) -> None:
    for key, at in list(attempt.hardware_at.items()):
        if attempt.stall.was_steady_at > at + _OUTLIVED_AFTER:
            del attempt.hardware_at[key], attempt.findings.hardware[key]
            attempt.findings.has_outlived_an_event = True


def explanation(attempt: State) -> str:
    events = attempt.findings.hardware.values()
    return hardware.explain(events) if events else ""
