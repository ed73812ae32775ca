"""Signals that end the job, and notices that ask it to stop at a step."""

import signal
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.rules.attempt import blaming, ending, rollcall, stages
from rankguard_launcher.rules.attempt.agreement import Agreement
from rankguard_launcher.rules.attempt.state import State

AGREEMENT_WAIT = 5.0  # for every rank's step; then those that have answered stop without the rest


def end_at_once(attempt: State, rank: int, event: p.Signalled) -> None:
    _enter(attempt, rank, event.signum, event.why)
    ending.begin(attempt)
    kill_if_insistent(attempt, rank, event)


def pass_on(attempt: State, rank: int, event: p.Signalled) -> None:
    """The first signal is the cause. A job that was running gets the checkpoint timeout."""
    if event.again:
        end_at_once(attempt, rank, event)
    else:
        _save(attempt, rank, p.Deliver(event.signum, event.by_slurm), event.why)


def end_for_restart(attempt: State, rank: int, event: stages.RestartWanted) -> None:
    if event.may_save:
        _save(attempt, rank, p.Deliver(signal.SIGTERM), event.why)
    else:
        kill_for_restart(attempt, rank, event)


def kill_for_restart(attempt: State, rank: int, event: stages.RestartWanted) -> None:
    if not attempt.is_ending:
        _enter(attempt, rank, signal.SIGKILL, event.why)
    ending.begin(attempt)
    if not event.may_save:
        attempt.order(p.Kill())


def _save(attempt: State, rank: int, delivery: p.Deliver, why: str) -> None:
    attempt.stop.by_slurm |= delivery.by_slurm
    if _enter(attempt, rank, signum := delivery.signum, why):
        if signum == signal.SIGINT:
            attempt.order(
                p.Say("interrupted; the job is ending. A second Ctrl-C kills it at once.")
            )
        if isinstance(attempt.stage, stages.Running):
            _begin_saving(attempt)
        _freeze(attempt)
    if attempt.stop.signum and attempt.stop.repeats.is_new(signum, rank, attempt.now):
        attempt.stop.signums.add(signum)
        attempt.order(delivery)


def stop_waiting(attempt: State, rank: int, event: p.Signalled) -> None:
    """A job that has succeeded may be waiting, with no deadline, for leftovers or a reader."""
    if not attempt.findings.causes:
        if attempt.is_unfinished:
            _enter(attempt, rank, event.signum, event.why)
        attempt.order(p.Deliver(event.signum))
    kill_if_insistent(attempt, rank, event)


def kill_if_insistent(attempt: State, _: int, event: p.Signalled) -> None:
    if event.again:
        ending.begin(attempt)
        attempt.order(p.Kill())


def _enter(attempt: State, rank: int, signum: int, why: str) -> bool:
    """False if it comes too late: after another, or after a failure that ends the job."""
    if attempt.stop.signum or attempt.stall.diagnosed_by < inf:
        return False
    if any(not end.by_peer for end in attempt.suspects.ends.values()):
        rollcall.close(attempt)
        if attempt.is_ending:
            return False
    blaming.certain_departures(attempt)
    attempt.stop.signum, attempt.stop.signums = signum, {signum}
    message = why or f"received {text.signal_name(signum)}"
    attempt.findings.add(attempt.cause(v.SIGNAL, 128 + signum, message, rank))
    return True


def _begin_saving(attempt: State) -> None:
    attempt.stop.save_ends = attempt.now + attempt.settings.checkpoint_timeout
    attempt.stage = stages.Saving(attempt.stop.save_ends)
    attempt.stall.restart(attempt.now)
    attempt.launcher.orphaned_at = inf
    attempt.roster.ready_by = max(attempt.roster.ready_by, attempt.stop.save_ends)
    if not attempt.settings.serve:
        blaming.suspects(attempt)
    if not attempt.task.end:
        attempt.shutdown_by = inf


def save_is_late(attempt: State, *_: object) -> None:
    ending.time_out(attempt, "the command had not exited after", "checkpoint_timeout")


def note_notice(attempt: State, _: int, notice: p.Noticed) -> None:
    attempt.stop.notice = attempt.stop.notice or notice


def give_notice(attempt: State, rank: int, notice: p.Noticed) -> None:
    is_news = not attempt.stop.notice or rank == HUB  # not each rank's own count
    if notice.signum:
        is_news = attempt.stop.repeats.is_new(notice.signum, rank, attempt.now)
    note_notice(attempt, rank, notice)
    if is_news:
        announce(attempt, notice)


def announce(attempt: State, notice: p.Noticed) -> None:
    attempt.stop.noticed_at = attempt.now
    if notice.signum:
        attempt.order(p.Relay(notice.signum, by_slurm=notice.by_slurm))
    if attempt.settings.notice_signal not in (None, notice.signum):
        attempt.order(p.Relay(attempt.settings.notice_signal or 0))
    if isinstance(attempt.stage, stages.Running):
        attempt.stage = stages.Running()  # ranks may now finish far apart
    _freeze(attempt)


def excuse(attempt: State, rank: int, event: p.Message) -> p.Message | None:
    """With --ok-after-notice, some exit codes stand for 0. An uncaught exception never does."""
    codes = attempt.settings.ok_after_notice
    if not (codes and attempt.stop.is_heeded and isinstance(event, p.Ended | p.Failing)):
        return event
    is_listed = any(first <= event.code <= last for first, last in codes)
    is_command = isinstance(event, p.Failing) or event.role == attempt.settings.command_role
    if not (is_listed and is_command and event.how.startswith("exited with")):
        return event
    if isinstance(event, p.Failing):
        attempt.order(p.Release(), rank)
    return event.replace(code=0) if isinstance(event, p.Ended) and event.gone else None


def relay(attempt: State, _: int, order: p.Relay) -> None:
    attempt.order(order)


def note_heeded(attempt: State, *_: object) -> None:
    attempt.stop.is_heeded = True


def _freeze(attempt: State) -> None:
    attempt.stall.saving = True
    if not attempt.stop.agreement:
        wait = min(AGREEMENT_WAIT, attempt.settings.checkpoint_timeout / 4)
        attempt.stop.agreement = Agreement(attempt.roster.reachable, attempt.now + wait)
        attempt.order(p.FreezeStep())


def hear_step(attempt: State, rank: int, answer: p.StepFrozen) -> None:
    if attempt.stop.agreement and attempt.stop.agreement.add(rank, answer):
        agree(attempt)


def agree(attempt: State, *_: object) -> None:
    agreement, notice = attempt.stop.agreement, attempt.stop.notice
    assert agreement
    attempt.order(p.StopAt(agreement.decide()))
    if notice and not (agreement.heard or attempt.stop.signum):
        warning = "the program has not called should_stop() so far. If it saves on a signal,"
        warning += " name that in --notice-signal. To end it, use `rankguard stop --now`"
        attempt.order(p.Say(f"stop notice ({notice.reason}), but {warning}"))
