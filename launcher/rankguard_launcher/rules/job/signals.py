"""Signals that end the job, and notices that ask it to stop at a step."""

import signal
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.rules.job import blaming, ending, rollcall, stages
from rankguard_launcher.rules.job.agreement import Agreement
from rankguard_launcher.rules.job.state import State

AGREEMENT_WAIT = 5.0  # for every rank's step; then those that have answered stop without the rest


def end_at_once(job: State, rank: int, event: p.Signalled) -> None:
    _enter(job, rank, event.signum, event.why)
    ending.begin(job)
    kill_if_insistent(job, rank, event)


def pass_on(job: State, rank: int, event: p.Signalled) -> None:
    """The first signal is the cause. A job that was running gets the checkpoint timeout."""
    if event.again:
        end_at_once(job, rank, event)
    else:
        _save(job, rank, p.Deliver(event.signum, event.by_slurm), event.why)


def end_for_restart(job: State, rank: int, event: stages.RestartWanted) -> None:
    if event.may_save:
        _save(job, rank, p.Deliver(signal.SIGTERM), event.why)
    else:
        kill_for_restart(job, rank, event)


def kill_for_restart(job: State, rank: int, event: stages.RestartWanted) -> None:
    if not job.is_ending:
        _enter(job, rank, signal.SIGKILL, event.why)
    ending.begin(job)
    if not event.may_save:
        job.order(p.Kill())


def _save(job: State, rank: int, delivery: p.Deliver, why: str) -> None:
    if _enter(job, rank, signum := delivery.signum, why):
        if signum == signal.SIGINT:
            job.order(p.Say("interrupted; the job is ending. A second Ctrl-C kills it at once."))
        if isinstance(job.stage, stages.Running):
            _begin_saving(job)
        _freeze(job)
    if job.stop.signum and job.stop.repeats.is_new(signum, rank, job.now):
        job.stop.signums.add(signum)
        job.order(delivery)


def stop_waiting(job: State, rank: int, event: p.Signalled) -> None:
    """A job that has succeeded may be waiting, with no deadline, for leftovers or a reader."""
    if not job.findings.causes:
        if job.is_unfinished:
            _enter(job, rank, event.signum, event.why)
        job.order(p.Deliver(event.signum))
    kill_if_insistent(job, rank, event)


def kill_if_insistent(job: State, _: int, event: p.Signalled) -> None:
    if event.again:
        ending.begin(job)
        job.order(p.Kill())


def _enter(job: State, rank: int, signum: int, why: str) -> bool:
    """False if it comes too late: after another, or after a failure that ends the job."""
    if job.stop.signum or job.stall.diagnosed_by < inf:
        return False
    if any(not end.echo for end in job.suspects.ends.values()):
        rollcall.close(job)
        if job.is_ending:
            return False
    blaming.certain_departures(job)
    job.stop.signum, job.stop.signums = signum, {signum}
    message = why or f"received {text.signal_name(signum)}"
    job.findings.add(job.cause(v.SIGNAL, 128 + signum, message, rank))
    return True


def _begin_saving(job: State) -> None:
    job.stop.save_ends = job.now + job.settings.checkpoint_timeout
    job.stage = stages.Saving(job.stop.save_ends)
    job.stall.restart(job.now)
    job.launcher.orphaned_at = inf
    job.roster.ready_by = max(job.roster.ready_by, job.stop.save_ends)
    if not job.settings.serve:
        blaming.suspects(job)
    if not job.task.end:
        job.shutdown_by = inf


def save_is_late(job: State, *_: object) -> None:
    ending.time_out(job, "the command had not exited after", "checkpoint_timeout")


def note_notice(job: State, _: int, notice: p.Noticed) -> None:
    job.stop.notice = job.stop.notice or notice


def give_notice(job: State, rank: int, notice: p.Noticed) -> None:
    is_news = not job.stop.notice or rank == HUB  # not each rank's own count
    if notice.signum:
        is_news = job.stop.repeats.is_new(notice.signum, rank, job.now)
    note_notice(job, rank, notice)
    if is_news:
        announce(job, notice)


def announce(job: State, notice: p.Noticed) -> None:
    job.stop.noticed_at = job.now
    if notice.signum:
        job.order(p.Relay(notice.signum, by_slurm=notice.by_slurm))
    if job.settings.notice_signal not in (None, notice.signum):
        job.order(p.Relay(job.settings.notice_signal or 0))
    if isinstance(job.stage, stages.Running):
        job.stage = stages.Running()  # ranks may now finish far apart
    _freeze(job)


def relay(job: State, _: int, order: p.Relay) -> None:
    job.order(order)


def note_heeded(job: State, *_: object) -> None:
    job.stop.is_heeded = True


def _freeze(job: State) -> None:
    job.stall.saving = True
    if not job.stop.agreement:
        wait = min(AGREEMENT_WAIT, job.settings.checkpoint_timeout / 4)
        job.stop.agreement = Agreement(job.roster.reachable, job.now + wait)
        job.order(p.Freeze())


def hear_step(job: State, rank: int, answer: p.Frozen) -> None:
    if job.stop.agreement and job.stop.agreement.add(rank, answer):
        agree(job)


def agree(job: State, *_: object) -> None:
    agreement, notice = job.stop.agreement, job.stop.notice
    assert agreement
    job.order(p.StopAt(agreement.decide()))
    if notice and not (agreement.heard or job.stop.signum):
        warning = "no program has called should_stop() or handles its signal, so far"
        job.order(p.Say(f"stop notice ({notice.reason}), but {warning}"))
