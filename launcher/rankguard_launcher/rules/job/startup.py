"""Supervisors join, and servers come through MPI_Init together."""

from math import inf

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.job import ending, serving, signals, stages
from rankguard_launcher.rules.job.state import State


def expect_ranks(job: State, now: float) -> None:
    job.roster.ready_by = min(job.roster.ready_by, now + job.settings.startup_timeout)


def admit(job: State, _: int, member: p.Joined) -> None:
    roster = job.roster
    expect_ranks(job, job.now)
    roster.add(member)
    if member.size != roster.size or member.serve not in (None, job.settings.serve):
        refuse(job, member.rank, member)
    elif (job.settings.stdin_rank or 0) >= member.size:
        message = f"--stdin-rank must be below {member.size}, the number of ranks"
        ending.abort(job, p.Cause(v.SETUP_FAILED, codes.CANNOT_START, message))
    elif roster.all_joined:
        _start(job)


def _start(job: State) -> None:
    roster, serve = job.roster, job.settings.serve
    job.stage = stages.Running()
    roster.running = set(roster.members)
    if serve:
        roster.loading, roster.initializing = set(roster.members), set(roster.members)
    job.task.runs, job.stall.busy = serve, not serve
    job.stall.restart(job.now)
    job.orders += roster.starts(job.launcher.machine, job.launcher.in_front).items()
    if not any(map(job.settings.shows, roster.members)):
        job.order(p.Say(f"--show-ranks leaves out every rank: the last is {max(roster.members)}"))
    if job.stop.notice:
        signals.announce(job, job.stop.notice)


def refuse(job: State, _: int, member: p.Joined) -> None:
    job.roster.add(member)
    message = "disagrees with the others on --serve or on the number of ranks"
    ending.abort(job, job.cause(v.SETUP_FAILED, codes.CANNOT_START, message, member.rank))


def dismiss(job: State, _: int, member: p.Joined) -> None:
    assert isinstance(job.stage, stages.Ending)
    job.roster.add(member)
    job.stage.unclean.add(member.rank)
    job.order(p.Terminate(), member.rank)


def note_dialled(job: State, rank: int, _: p.Dialled) -> None:
    job.roster.dialled.add(rank)
    _arrive(job, rank, job.roster.loading)


def note_initialized(job: State, rank: int, _: p.Initialized) -> None:
    _arrive(job, rank, job.roster.initializing)


def note_ready(job: State, rank: int, _: p.Ready) -> None:
    roster = job.roster
    for awaited in (roster.loading, roster.initializing):
        _arrive(job, rank, awaited)  # another server does not tell us of these
    roster.ready.add(rank)
    if roster.all_ready:
        roster.ready_by = inf
        job.stall.restart(job.now)
        serving.time_drain(job)


def _arrive(job: State, rank: int, awaited: set[int]) -> None:
    if rank in awaited:
        awaited.remove(rank)
        if not awaited:
            job.order(p.Proceed())


def is_late(job: State, *_: object) -> None:
    late, what = job.roster.laggards()
    job.launcher.may_start_more = False  # nobody is waited for twice
    ending.time_out(job, f"{what} within", "startup_timeout", late[0] if late else None)
