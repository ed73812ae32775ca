"""Supervisors join, and servers come through MPI_Init together."""

from math import inf

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt import ending, serving, signals, stages
from rankguard_launcher.rules.attempt.state import State


def expect_ranks(attempt: State, now: float) -> None:
    attempt.roster.ready_by = min(attempt.roster.ready_by, now + attempt.settings.startup_timeout)


def admit(attempt: State, _: int, member: p.Joined) -> None:
    roster = attempt.roster
    expect_ranks(attempt, attempt.now)
    roster.add(member)
    if member.size != roster.size or member.serve not in (None, attempt.settings.serve):
        refuse(attempt, member.rank, member)
    elif (attempt.settings.stdin_rank or 0) >= member.size:
        message = f"--stdin-rank must be below {member.size}, the number of ranks"
        ending.abort(attempt, p.Cause(v.SETUP_FAILED, codes.CANNOT_START, message))
    elif roster.all_joined:
        _start(attempt)


def _start(attempt: State) -> None:
    roster, serve = attempt.roster, attempt.settings.serve
    attempt.stage = stages.Running()
    roster.running = set(roster.members)
    if serve:
        roster.loading, roster.initializing = set(roster.members), set(roster.members)
    shows_work = attempt.settings.progress_pattern or attempt.settings.stall_file
    attempt.task.runs = serve
    attempt.stall.busy = not serve or bool(shows_work and not attempt.settings.sees_batches)
    attempt.stall.start(attempt.now)
    attempt.orders += roster.starts(attempt.launcher.machine, attempt.launcher.in_front).items()
    if not any(map(attempt.settings.shows, roster.members)):
        attempt.order(
            p.Say(f"--show-ranks leaves out every rank: the last is {max(roster.members)}")
        )
    if attempt.stop.notice:
        signals.announce(attempt, attempt.stop.notice)


def refuse(attempt: State, _: int, member: p.Joined) -> None:
    attempt.roster.add(member)
    message = "disagrees with the others on --serve or on the number of ranks"
    ending.abort(attempt, attempt.cause(v.SETUP_FAILED, codes.CANNOT_START, message, member.rank))


def dismiss(attempt: State, _: int, member: p.Joined) -> None:
    assert isinstance(attempt.stage, stages.Ending)
    attempt.roster.add(member)
    attempt.stage.unclean.add(member.rank)
    attempt.order(p.Terminate(), member.rank)


def note_mpi_init(attempt: State, rank: int, _: p.EnteredMpiInit) -> None:
    attempt.roster.uses_mpi.add(rank)
    _arrive(attempt, rank, attempt.roster.loading)


def note_initialized(attempt: State, rank: int, _: p.FinishedMpiInit) -> None:
    _arrive(attempt, rank, attempt.roster.initializing)


def note_ready(attempt: State, rank: int, _: p.Ready) -> None:
    roster = attempt.roster
    for awaited in (roster.loading, roster.initializing):
        _arrive(attempt, rank, awaited)  # another server does not tell us of these
    roster.ready.add(rank)
    if roster.all_ready:
        roster.ready_by = inf
        attempt.stall.restart(attempt.now)
        serving.time_drain(attempt)


def _arrive(attempt: State, rank: int, awaited: set[int]) -> None:
    if rank in awaited:
        awaited.remove(rank)
        if not awaited:
            attempt.order(p.Proceed())


def is_late(attempt: State, *_: object) -> None:
    late, what = attempt.roster.late_ranks()
    attempt.launcher.may_start_more = False  # nobody is waited for twice
    ending.time_out(attempt, f"{what} within", "startup_timeout", late[0] if late else None)
