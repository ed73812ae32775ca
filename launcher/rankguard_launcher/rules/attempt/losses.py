"""A supervisor, the process in front or the launcher is gone."""

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Cause
from rankguard_launcher.rules.attempt import blaming, ending, rollcall, signals, stages
from rankguard_launcher.rules.attempt.state import State

_SIGNAL_WAIT = 0.5


def note_loss(attempt: State, rank: int, event: p.Lost) -> None:
    if not event.reachable:
        attempt.roster.lose(rank)
        signals.hear_step(attempt, rank, p.StepFrozen(None, False))
        if isinstance(stage := attempt.stage, stages.Ending) and rank in stage.unclean:
            # One that is overdue may have asked for time, and not been heard.
            attempt.roster.one_may_still_run |= (
                rank in stage.finishing or attempt.now >= stage.until
            )
            stage.unclean.remove(rank)
    ending.finish_if_clean(attempt)


def lose(attempt: State, rank: int, event: p.Lost) -> None:
    note_loss(attempt, rank, event)
    _fail(attempt, rank, event)


def _fail(attempt: State, rank: int, event: p.Lost) -> None:
    launcher, hint = attempt.launcher, "Check whether that host failed, or who killed the process."
    if event.silent:
        hint = "Check that host. If it was only slow, raise --peer-timeout."
    elif launcher.carries_output and rank != HUB:
        hint += " Under MPICH's mpiexec, also check that the job's output can be written."
    cause = attempt.cause(v.NODE_LOST, codes.LOST, event.message, rank, hint=hint)
    if rank == HUB and isinstance(attempt.stage, stages.Running):
        # scancel kills the batch script's processes while its TERM is on its way to the ranks.
        launcher.front_loss = launcher.front_loss or cause
        wait = min(_SIGNAL_WAIT, attempt.settings.term_grace / 2)
        if attempt.stop.is_heeded:  # the ranks may be saving
            wait = max(
                wait, attempt.stop.noticed_at + attempt.settings.checkpoint_timeout - attempt.now
            )
        launcher.orphaned_at = min(launcher.orphaned_at, attempt.now + wait)
        return
    blaming.certain_departures(attempt)
    attempt.findings.add(cause)
    if rank != HUB:
        rollcall.tell_task(attempt)
    can_save = attempt.task.runs and rank != 0 if attempt.settings.serve else attempt.roster.running
    if isinstance(attempt.stage, stages.Saving) and can_save:
        rollcall.hear(attempt, rank)
    elif not (rank == HUB and attempt.stop.signum):
        ending.begin(attempt)


def launcher_never_started(attempt: State, _: int, event: p.LauncherExited) -> None:
    attempt.launcher.may_start_more = False
    message = f"{event.name} exited with {event.code} before all ranks began"
    hint = "Its own message, above, should say why."
    ending.abort(attempt, Cause(v.SETUP_FAILED, codes.CANNOT_START, message, hint=hint))


def lose_launcher(attempt: State, _: int, event: p.LauncherExited) -> None:
    _fail(attempt, HUB, p.Lost(f"{event.name} exited with {event.code} while the job ran"))


def note_launcher_exit(attempt: State, _: int, event: p.LauncherExited) -> None:
    attempt.launcher.may_start_more = False
    judge_launcher(attempt, event)
    ending.finish_if_clean(attempt)


def judge_launcher(attempt: State, event: p.LauncherExited) -> None:
    """One that fails though its ranks have succeeded may not have written their output."""
    is_success = not (attempt.findings.causes or attempt.stop.notice)
    if attempt.launcher.carries_output and event.code and is_success:
        message = f"{event.name} exited with {event.code}, though every rank had succeeded"
        hint = "Its own message, above, should say why. Some output may be lost."
        attempt.findings.add(Cause(v.OUTPUT_FAILED, event.code, message, hint=hint))
