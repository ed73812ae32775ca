"""A rank's command or server has ended, or says that it is about to."""

from math import inf

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.job import blaming, ending, rollcall, stages
from rankguard_launcher.rules.job.departures import Kind
from rankguard_launcher.rules.job.state import RollCall, State

_SAY_LEAVING_AFTER = 10.0


def note_end(job: State, rank: int, end: p.Ended, by_us: bool = True) -> None:
    was_failing = job.departures.bears_on_blame(rank, job.now)
    job.roster.note_end(rank, end, by_us and not (was_failing and end.code))
    if not end.code:
        job.departures.leave(rank, end, job.now)


def rank_ended(job: State, rank: int, end: p.Ended) -> None:
    is_command, roster = not job.settings.serve, job.roster
    by_us = end.ours or (is_command and rollcall.has_answered(job, rank))
    is_new = rank not in roster.fates
    note_end(job, rank, end, by_us)
    is_expected = not end.code and (is_command or isinstance(job.stage, stages.Stopping))
    if is_new and not by_us and not is_expected:
        _note_timeout(job, rank, end.timed_out, is_new=False)
        rollcall.suspect(job, rank, end)
    stage = job.stage
    helper_runs = isinstance(stage, stages.Stopping) and stage.helper_runs
    if not (roster.running or job.task.runs or helper_runs):
        ending.begin(job)
    elif isinstance(stage, stages.Running) and is_expected and not job.stop.notice:
        until = min(stage.until, job.now + job.settings.straggler_timeout)
        job.stage = stages.Running(until)


def stragglers_are_late(job: State, *_: object) -> None:
    running, limit = sorted(job.roster.running), text.duration(job.settings.straggler_timeout)
    message = f"{text.ranks(running)} still ran {limit} after another had finished"
    hint = "If ranks may finish that far apart, raise --straggler-timeout."
    ending.abort(job, job.cause(v.STALL, codes.STALLED, message, running[0], hint=hint))


def conclude(job: State, rank: int, _: p.Concluded) -> None:
    job.order(p.Say(f"rank {rank} called MPI_Abort with 0, so the job ends"))
    ending.begin(job)


def take_hint(job: State, rank: int, event: p.Failing) -> None:
    """The failing program is held until we know whether any rank had died before it."""
    if rank in job.roster.fates:
        return
    _note_timeout(job, rank, event.timed_out, is_new=True)
    departures = job.departures
    is_first = not (job.hint_call or job.suspects.ends or departures.evidence(job.now, False))
    departures.fail(rank, event, job.now)
    if isinstance(job.stage, stages.Saving):
        blaming.certain_departures(job)
    elif event.own:
        departures.say_at = min(departures.say_at, job.now + _SAY_LEAVING_AFTER)
    if is_first and event.told:
        job.hint_call = rank, RollCall(job.roster.reachable, job.now + blaming.ROLL_CALL_WAIT)
        job.order(p.RollCall(for_hint=True))
    elif not job.hint_call and not job.suspects.roll_call:
        job.order(p.Release(), rank)


def _note_timeout(job: State, rank: int, timed_out: bool, is_new: bool) -> None:
    """The survey goes out before any order to end, and supervisors answer it first."""
    if job.roster.size != 1 and job.timeouts.note(rank, timed_out, job.now, is_new):
        job.order(p.Diagnose(p.TIMEOUT))


def hear_roll_call(job: State, rank: int, answer: p.Present) -> None:
    if not answer.for_hint:
        rollcall.hear(job, rank)
    elif job.hint_call and job.hint_call[1].hear(rank):
        close_hint_call(job)


def close_hint_call(job: State, *_: object) -> None:
    if job.hint_call and all(end.echo for end in job.suspects.ends.values()):
        job.departures.mark_first(job.hint_call[0])
    job.hint_call = None
    job.order(p.Release())


def say_who_is_leaving(job: State, *_: object) -> None:
    job.departures.say_at = inf
    if ranks := job.departures.evidence(job.now, certain=True):
        wait = f"waiting up to {text.duration(job.settings.stop_timeout)} (--stop-timeout)"
        job.order(p.Say(f"{text.ranks(ranks)} failed, and has yet to exit; {wait}"))


def note_outlived(job: State, rank: int, _: p.Outlived) -> None:
    if not job.departures.is_certain(rank):
        job.departures.outlive(rank, job.now)


def note_waiting(job: State, rank: int, event: p.Waiting) -> None:
    job.departures.hear(rank, event.how, job.now)


def awaited(job: State) -> list[int]:
    """Nothing of this shortens a save, or the time of a job that is ending anyway."""
    if not isinstance(job.stage, stages.Running | stages.Draining | stages.Stopping):
        return []
    return job.departures.awaited(anyone_in_mpi=bool(job.roster.dialled))


def may_strand(job: State) -> bool:
    """A rank has died of the signal, so those that are done will wait in MPI_Finalize for ever."""
    return (
        isinstance(job.stage, stages.Saving) and not job.settings.serve and job.roster.one_deserted
    )


def watch_while_awaited(job: State) -> None:
    if job.departures.are_watched != bool(awaited(job) or may_strand(job)) and not job.is_ending:
        job.order(p.Watch(job.departures.toggle_watch()))


def end_for_departure(job: State, *_: object) -> None:
    rank = job.departures.first_stuck(awaited(job), job.roster)[1]
    departure = job.departures.by_rank[rank]
    if departure.kind is Kind.UNFINALIZED:
        message = "exited 0 without MPI_Finalize, and the other ranks went on waiting"
    elif departure.kind is Kind.ABSENT:
        waiting = job.departures.waiting_in_mpi()
        who = f"{text.ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'}"
        message = f"has left without calling MPI_Init, and {who} for it in MPI_Init"
    else:
        job.departures.outlive(rank, job.now)
        rank_ended(job, rank, departure.end)
        return
    ending.abort(job, job.cause(v.TASK_FAILED, 1, message, rank))
