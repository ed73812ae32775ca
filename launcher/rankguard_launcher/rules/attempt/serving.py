"""A served job: the task's exit, its batches, and stopping the servers."""

from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt import batches, blaming, ending, rollcall, stages
from rankguard_launcher.rules.attempt.state import State


def note_connection(attempt: State, *_: object) -> None:
    attempt.task.has_connected = True


def note_task_end(attempt: State, _: int, end: p.Ended) -> None:
    task = attempt.task
    task.runs &= not end.gone
    if task.end or end.ours:
        return
    task.end = end
    if end.code and not blaming.follows_from_a_loss(attempt, end):
        attempt.findings.own_status = end.code
    if not attempt.suspects.ends and not attempt.batches.unsettled():
        blaming.task(attempt)


def task_ended(attempt: State, rank: int, end: p.Ended) -> None:
    note_task_end(attempt, rank, end)
    if end.gone and end.ours:
        return
    attempt.begin_shutdown(attempt.now)
    if not end.gone:
        if (
            isinstance(attempt.stage, stages.Reacting)
            and attempt.settings.sees_batches
            and attempt.task.is_blamed
        ):
            ending.begin(attempt)  # which spares its exit handlers; they have no world to use
        return
    if (
        not attempt.task.has_connected
        and (attempt.roster.size or 0) > 1
        and attempt.settings.sees_batches
    ):
        attempt.order(
            p.Say("the task never connected. To run the command on every rank, drop --serve")
        )
    was_reacting = isinstance(attempt.stage, stages.Reacting)
    if attempt.suspects.ends and not was_reacting:
        _await_roll_call(attempt)
    elif attempt.findings.has(v.RANK_DIED, v.NODE_LOST):
        ending.begin(attempt)
    elif end.code and (attempt.batches.unsettled() or batches.is_of_a_pool(end.batch)):
        _await_roll_call(attempt)  # the batch may have failed because a rank is dying
    else:
        _drain(attempt)


def _await_roll_call(attempt: State) -> None:
    attempt.stage = stages.Reacting()
    rollcall.call_roll(attempt)


def _drain(attempt: State) -> None:
    attempt.stage = stages.Draining()
    if attempt.settings.sees_batches:
        attempt.order(p.Drain(), 0)
        time_drain(attempt)
    if attempt.settings.stop_helper or not attempt.settings.sees_batches:
        _stop_servers(attempt, attempt.stage.until)


def time_drain(attempt: State) -> None:
    """Batches have the shutdown grace from when the servers can run them."""
    is_due = attempt.settings.sees_batches and attempt.roster.all_ready
    if is_due and isinstance(stage := attempt.stage, stages.Draining | stages.Stopping):
        attempt.stage = stage.replace(
            until=min(stage.until, attempt.now + attempt.settings.shutdown_grace)
        )


def drain_is_late(attempt: State, *_: object) -> None:
    blaming.batches(attempt, attempt.now)
    ending.time_out(attempt, "the task's batches still ran after", "shutdown_grace")


def drained(attempt: State, *_: object) -> None:
    attempt.stall.busy = False
    if isinstance(attempt.stage, stages.Stopping):
        attempt.stage = attempt.stage.replace(until=inf)
    else:
        _stop_servers(attempt, inf)


def _stop_servers(attempt: State, drained_by: float) -> None:
    attempt.stage = stages.Stopping(drained_by)
    attempt.order(p.StopServers(), 0)


def helper_ended(attempt: State, _: int, end: p.Ended) -> None:
    if isinstance(attempt.stage, stages.Stopping):
        attempt.stage = attempt.stage.replace(helper_runs=False)
    if end.code and not end.ours and 0 in attempt.roster.running:
        ending.abort(
            attempt, attempt.cause(v.STOP_FAILED, end.code, f"the stop helper {end.how}", 0)
        )
    elif not attempt.roster.running:
        ending.begin(attempt)


def batch_failed(attempt: State, sender: int, event: p.BatchFailed) -> None:
    rank = sender if event.rank is None else event.rank
    host = attempt.roster.host(rank) or ""
    if attempt.batches.fail(event.batch, rank, host, event.traceback, attempt.now):
        attempt.order(p.FailBatch(event.batch, rank, host, event.traceback, event.skips), 0)
        if attempt.task.end and attempt.task.end.code and not attempt.task.runs:
            ending.begin(attempt)


def batch_drained(attempt: State, _: int, event: p.BatchDrained) -> None:
    attempt.batches.get(event.batch).drained = True


def batch_seen(attempt: State, _: int, event: p.BatchSeen) -> None:
    attempt.batches.get(event.batch).seen = True


def interrupt(attempt: State, _: int, event: p.Interrupt) -> None:
    attempt.order(event)


def name_uninterrupted(attempt: State, rank: int, event: p.InterruptIgnored) -> None:
    attempt.order(event.replace(rank=rank, host=attempt.roster.host(rank) or ""), 0)


def blame_late_batches(attempt: State, *_: object) -> None:
    blaming.batches(attempt, attempt.now - attempt.settings.shutdown_grace)


def end_for_late_batches(attempt: State, *_: object) -> None:
    blame_late_batches(attempt)
    ending.begin(attempt)


def note_raised(attempt: State, rank: int, event: p.ServerRaised) -> None:
    attempt.raised.pop(rank, None)
    if event.how:
        attempt.raised[rank] = event
