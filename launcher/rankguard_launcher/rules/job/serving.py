"""A served job: the task's exit, its batches, and stopping the servers."""

from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.job import batches, blaming, ending, rollcall, stages
from rankguard_launcher.rules.job.state import State


def note_connection(job: State, *_: object) -> None:
    job.task.has_connected = True


def note_task_end(job: State, _: int, end: p.Ended) -> None:
    task = job.task
    task.runs &= not end.gone
    if task.end or end.ours:
        return
    task.end = end
    if end.code and not blaming.follows_from_a_loss(job, end):
        job.findings.own_status = end.code
    if not job.suspects.ends and not job.batches.unsettled():
        blaming.task(job)


def task_ended(job: State, rank: int, end: p.Ended) -> None:
    note_task_end(job, rank, end)
    if end.gone and end.ours:
        return
    job.begin_shutdown(job.now)
    if not end.gone:
        if isinstance(job.stage, stages.Reacting) and job.serves_batches and job.task.is_blamed:
            ending.begin(job)  # which spares its exit handlers; they have no world to use
        return
    if not job.task.has_connected and (job.roster.size or 0) > 1 and job.serves_batches:
        job.order(p.Say("the task never connected; to run it on every rank, drop --serve"))
    was_reacting = isinstance(job.stage, stages.Reacting)
    if job.suspects.ends and not was_reacting:
        _await_roll_call(job)
    elif job.findings.has(v.RANK_DIED, v.NODE_LOST):
        ending.begin(job)
    elif end.code and (job.batches.unsettled() or batches.is_of_a_pool(end.batch)):
        _await_roll_call(job)  # the batch may have failed because a rank is dying
    else:
        _drain(job)


def _await_roll_call(job: State) -> None:
    job.stage = stages.Reacting()
    rollcall.call_roll(job)


def _drain(job: State) -> None:
    job.stage = stages.Draining()
    if job.serves_batches:
        job.order(p.Drain(), 0)
        time_drain(job)
    if job.settings.stop_helper or not job.serves_batches:
        _stop_servers(job, job.stage.until)


def time_drain(job: State) -> None:
    """Batches have the shutdown grace from when the servers can run them."""
    is_due = job.serves_batches and job.roster.all_ready
    if is_due and isinstance(stage := job.stage, stages.Draining | stages.Stopping):
        job.stage = stage.replace(until=min(stage.until, job.now + job.settings.shutdown_grace))


def drain_is_late(job: State, *_: object) -> None:
    blaming.batches(job, job.now)
    ending.time_out(job, "the task's batches still ran after", "shutdown_grace")


def drained(job: State, *_: object) -> None:
    job.stall.busy = False
    if isinstance(job.stage, stages.Stopping):
        job.stage = job.stage.replace(until=inf)
    else:
        _stop_servers(job, inf)


def _stop_servers(job: State, drained_by: float) -> None:
    job.stage = stages.Stopping(drained_by)
    job.order(p.StopServers(), 0)


def helper_ended(job: State, _: int, end: p.Ended) -> None:
    if isinstance(job.stage, stages.Stopping):
        job.stage = job.stage.replace(helper_runs=False)
    if end.code and not end.ours and 0 in job.roster.running:
        ending.abort(job, job.cause(v.STOP_FAILED, end.code, f"the stop helper {end.how}", 0))
    elif not job.roster.running:
        ending.begin(job)


def batch_failed(job: State, sender: int, event: p.BatchFailed) -> None:
    rank = sender if event.rank is None else event.rank
    host = job.roster.host(rank) or ""
    if job.batches.fail(event.batch, rank, host, event.traceback, job.now):
        job.order(p.FailBatch(event.batch, rank, host, event.traceback, event.skips), 0)
        if job.task.end and job.task.end.code and not job.task.runs:
            ending.begin(job)


def batch_drained(job: State, _: int, event: p.BatchDrained) -> None:
    job.batches.get(event.batch).drained = True


def batch_seen(job: State, _: int, event: p.BatchSeen) -> None:
    job.batches.get(event.batch).seen = True


def interrupt(job: State, _: int, event: p.Interrupt) -> None:
    job.order(event)


def name_unyielding(job: State, rank: int, event: p.Unyielding) -> None:
    job.order(event.replace(rank=rank, host=job.roster.host(rank) or ""), 0)


def blame_late_batches(job: State, *_: object) -> None:
    blaming.batches(job, job.now - job.settings.shutdown_grace)


def end_for_late_batches(job: State, *_: object) -> None:
    blame_late_batches(job)
    ending.begin(job)
