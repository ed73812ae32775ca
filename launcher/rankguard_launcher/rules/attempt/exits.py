"""A rank's command or server has ended, or says that it is about to."""

from math import inf

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt import blaming, ending, rollcall, stages
from rankguard_launcher.rules.attempt.departures import Kind
from rankguard_launcher.rules.attempt.state import RollCall, State

_SAY_LEAVING_AFTER = 10.0


def note_end(attempt: State, rank: int, end: p.Ended, by_us: bool = True) -> None:
    was_failing = attempt.departures.bears_on_blame(rank, attempt.now)
    by_us = by_us and not (was_failing and end.code)
    if end.by_peer and attempt.findings.causes and not by_us:
        attempt.roster.fates.setdefault(rank, blaming.VICTIM)
    attempt.roster.note_end(rank, end, by_us)
    if not end.code:
        attempt.departures.leave(rank, end, attempt.now)


def rank_ended(attempt: State, rank: int, end: p.Ended) -> None:
    is_command, roster = not attempt.settings.serve, attempt.roster
    by_us = end.ours or (is_command and rollcall.has_answered(attempt, rank))
    is_new = rank not in roster.fates
    note_end(attempt, rank, end, by_us)
    is_expected = not end.code and (is_command or isinstance(attempt.stage, stages.Stopping))
    if is_new and not by_us and not is_expected:
        _note_timeout(attempt, rank, end.timed_out, is_new=False)
        rollcall.suspect(attempt, rank, end)
    stage = attempt.stage
    helper_runs = isinstance(stage, stages.Stopping) and stage.helper_runs
    if not (roster.running or attempt.task.runs or helper_runs):
        ending.begin(attempt)
    elif isinstance(stage, stages.Running) and is_expected and not attempt.stop.notice:
        until = min(stage.until, attempt.now + attempt.settings.straggler_timeout)
        attempt.stage = stages.Running(until)


def stragglers_are_late(attempt: State, *_: object) -> None:
    running, limit = (
        sorted(attempt.roster.running),
        text.duration(attempt.settings.straggler_timeout),
    )
    message = f"{text.ranks(running)} still ran {limit} after another had finished"
    hint = "If ranks may finish that far apart, raise --straggler-timeout."
    ending.abort(attempt, attempt.cause(v.STALL, codes.STALLED, message, running[0], hint=hint))


def conclude(attempt: State, rank: int, _: p.AbortedWithZero) -> None:
    attempt.order(p.Say(f"rank {rank} called MPI_Abort with 0, so the job ends"))
    ending.begin(attempt)


def take_hint(attempt: State, rank: int, event: p.Failing) -> None:
    """The failing program is held until we know whether any rank had died before it."""
    if rank in attempt.roster.fates:
        return
    _note_timeout(attempt, rank, event.timed_out, is_new=True)
    departures = attempt.departures
    is_first = not (
        attempt.hint_call or attempt.suspects.ends or departures.evidence(attempt.now, False)
    )
    departures.fail(rank, event, attempt.now)
    if isinstance(attempt.stage, stages.Saving):
        blaming.certain_departures(attempt)
    elif event.own:
        departures.say_at = min(departures.say_at, attempt.now + _SAY_LEAVING_AFTER)
    if is_first and event.told:
        attempt.hint_call = (
            rank,
            RollCall(attempt.roster.reachable, attempt.now + blaming.ROLL_CALL_WAIT),
        )
        attempt.order(p.RollCall(for_hint=True))
    elif not attempt.hint_call and not attempt.suspects.roll_call:
        attempt.order(p.Release(), rank)


def _note_timeout(attempt: State, rank: int, timed_out: bool, is_new: bool) -> None:
    """The survey goes out before any order to end, and supervisors answer it first."""
    if attempt.roster.size != 1 and attempt.timeouts.note(rank, timed_out, attempt.now, is_new):
        attempt.order(p.Diagnose(p.TIMEOUT))


def hear_roll_call(attempt: State, rank: int, answer: p.RollCallAnswer) -> None:
    if not answer.for_hint:
        rollcall.hear(attempt, rank)
    elif attempt.hint_call and attempt.hint_call[1].hear(rank):
        close_hint_call(attempt)


def close_hint_call(attempt: State, *_: object) -> None:
    if attempt.hint_call and all(end.by_peer for end in attempt.suspects.ends.values()):
        attempt.departures.mark_first(attempt.hint_call[0])
    attempt.hint_call = None
    attempt.order(p.Release())


def say_who_is_leaving(attempt: State, *_: object) -> None:
    attempt.departures.say_at = inf
    if ranks := attempt.departures.evidence(attempt.now, certain=True):
        wait = f"waiting up to {text.duration(attempt.settings.stop_timeout)} (--stop-timeout)"
        attempt.order(p.Say(f"{text.ranks(ranks)} failed, and has yet to exit; {wait}"))


def note_outlived(attempt: State, rank: int, _: p.WrapperWentOn) -> None:
    if not attempt.departures.is_certain(rank):
        attempt.departures.outlive(rank, attempt.now)


def note_waiting(attempt: State, rank: int, event: p.Waiting) -> None:
    attempt.departures.hear(rank, event.how, attempt.now)


def awaited(attempt: State) -> list[int]:
    """Nothing of this shortens a save, or the time of a job that is ending anyway."""
    if not isinstance(attempt.stage, stages.Running | stages.Draining | stages.Stopping):
        return []
    return attempt.departures.awaited(anyone_in_mpi=bool(attempt.roster.uses_mpi))


def may_strand(attempt: State) -> bool:
    """A rank has died of the signal, so those that are done will wait in MPI_Finalize for ever."""
    return (
        isinstance(attempt.stage, stages.Saving)
        and not attempt.settings.serve
        and attempt.roster.one_left_unfinalized
    )


def watch_while_awaited(attempt: State) -> None:
    if (
        attempt.departures.are_watched != bool(awaited(attempt) or may_strand(attempt))
        and not attempt.is_ending
    ):
        attempt.order(p.Watch(attempt.departures.toggle_watch()))


def end_for_departure(attempt: State, *_: object) -> None:
    rank = attempt.departures.first_stuck(awaited(attempt), attempt.roster)[1]
    departure = attempt.departures.by_rank[rank]
    if departure.kind is Kind.UNFINALIZED:
        message = "exited 0 without MPI_Finalize, and the other ranks went on waiting"
    elif departure.kind is Kind.ABSENT:
        waiting = attempt.departures.waiting_in_mpi()
        who = f"{text.ranks(waiting)} {'waits' if len(waiting) == 1 else 'wait'}"
        message = f"has left without calling MPI_Init, and {who} for it in MPI_Init"
    else:
        attempt.departures.outlive(rank, attempt.now)
        rank_ended(attempt, rank, departure.end)
        return
    ending.abort(attempt, attempt.cause(v.TASK_FAILED, 1, message, rank))
