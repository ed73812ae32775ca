"""Finding the first rank to fail: the first death to be heard of is often a victim's."""

from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.job import blaming, ending, stages
from rankguard_launcher.rules.job.state import RollCall, State

UNINFORMED_WAIT = 2.0  # for a task that we cannot tell of a lost rank, to print what it has heard


def suspect(job: State, rank: int, end: p.Ended) -> None:
    is_saving = isinstance(job.stage, stages.Saving)
    if is_saving and not job.settings.serve:
        # Nobody's time is cut short, so there is nothing to settle first.
        if not end.echo and not blaming.is_of_signal(job, end):
            blaming.rank(job, rank, end)
    elif job.findings.has(v.RANK_DIED):
        if not end.echo:
            blaming.rank(job, rank, end)
    else:
        job.suspects.ends[rank] = end
        if not is_saving:
            job.begin_shutdown(job.now)
        if end.echo:
            job.suspects.echoes_until = min(job.suspects.echoes_until, job.now + blaming.ECHO_WAIT)
        else:
            call_roll(job)


def call_roll(job: State, *_: object) -> None:
    job.suspects.echoes_until = inf
    if not job.suspects.roll_call:
        job.suspects.roll_call = RollCall(job.roster.reachable, job.now + blaming.ROLL_CALL_WAIT)
        job.order(p.RollCall())


def has_answered(job: State, rank: int) -> bool:
    return bool(job.suspects.roll_call and rank not in job.suspects.roll_call.silent)


def hear(job: State, rank: int) -> None:
    if job.suspects.roll_call and job.suspects.roll_call.hear(rank):
        close(job)


def close(job: State, *_: object) -> None:
    blaming.suspects(job)
    if not job.task.runs:
        ending.begin(job)
        return
    tell_task(job)
    if not isinstance(job.stage, stages.Saving | stages.Reacting):
        most = inf if job.serves_batches else UNINFORMED_WAIT
        job.stage = stages.Reacting(job.now + min(job.settings.shutdown_grace, most))


def tell_task(job: State) -> None:
    for cause in job.findings.causes:
        if cause.kind in (v.RANK_DIED, v.NODE_LOST):
            where = "" if cause.rank is None else f"rank {cause.rank} ({cause.host}): "
            job.order(p.LoseWorld(where + cause.message), 0)
            return
