"""Finding the first rank to fail: the first death to be heard of is often a victim's.

A killed rank's peers may see its sockets close seconds before it can be reaped, as when it frees a
GPU. So an agent that answers a roll call reads a dying rank's exit status from /proc.
"""

from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt import blaming, ending, stages
from rankguard_launcher.rules.attempt.state import RollCall, State

UNINFORMED_WAIT = 2.0  # for a task that we cannot tell of a lost rank, to print what it has heard


def suspect(attempt: State, rank: int, end: p.Ended) -> None:
    is_saving = isinstance(attempt.stage, stages.Saving)
    if is_saving and not attempt.settings.serve:
        # Nobody's time is cut short, so there is nothing to settle first.
        if not end.by_peer and not blaming.is_of_signal(attempt, end):
            blaming.rank(attempt, rank, end)
    elif attempt.findings.has(v.RANK_DIED):
        if not end.by_peer:
            blaming.rank(attempt, rank, end)
    else:
        attempt.suspects.ends[rank] = end
        if not is_saving:
            attempt.begin_shutdown(attempt.now)
        if end.by_peer:
            attempt.suspects.real_cause_by = min(
                attempt.suspects.real_cause_by, attempt.now + blaming.REAL_CAUSE_WAIT
            )
        else:
            call_roll(attempt)


def call_roll(attempt: State, *_: object) -> None:
    attempt.suspects.real_cause_by = inf
    if not attempt.suspects.roll_call:
        attempt.suspects.roll_call = RollCall(
            attempt.roster.reachable, attempt.now + blaming.ROLL_CALL_WAIT
        )
        attempt.order(p.RollCall())


def has_answered(attempt: State, rank: int) -> bool:
    return bool(attempt.suspects.roll_call and rank not in attempt.suspects.roll_call.silent)


def hear(attempt: State, rank: int) -> None:
    if attempt.suspects.roll_call and attempt.suspects.roll_call.hear(rank):
        close(attempt)


def close(attempt: State, *_: object) -> None:
    blaming.suspects(attempt)
    if not attempt.task.runs:
        ending.begin(attempt)
        return
    tell_task(attempt)
    if not isinstance(attempt.stage, stages.Saving | stages.Reacting):
        most = inf if attempt.settings.sees_batches else UNINFORMED_WAIT
        attempt.stage = stages.Reacting(attempt.now + min(attempt.settings.shutdown_grace, most))


def tell_task(attempt: State) -> None:
    for cause in attempt.findings.causes:
        if cause.kind in (v.RANK_DIED, v.NODE_LOST):
            where = "" if cause.rank is None else f"rank {cause.rank} ({cause.host}): "
            attempt.order(p.LoseWorld(where + cause.message), 0)
            return
