"""A supervisor, the process in front or the launcher is gone."""

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Cause
from rankguard_launcher.rules.job import blaming, ending, rollcall, signals, stages
from rankguard_launcher.rules.job.state import State

_SIGNAL_WAIT = 0.5


def note_loss(job: State, rank: int, event: p.Lost) -> None:
    if not event.reachable:
        job.roster.lose(rank)
        signals.hear_step(job, rank, p.Frozen(None, False))
        if isinstance(stage := job.stage, stages.Ending) and rank in stage.unclean:
            # One that is overdue may have asked for time, and not been heard.
            job.roster.one_lingers |= rank in stage.finishing or job.now >= stage.until
            stage.unclean.remove(rank)
    ending.finish_if_clean(job)


def lose(job: State, rank: int, event: p.Lost) -> None:
    note_loss(job, rank, event)
    _fail(job, rank, event)


def _fail(job: State, rank: int, event: p.Lost) -> None:
    launcher, hint = job.launcher, ""
    if event.silent:
        hint = "Check that host. If it was only slow, raise --peer-timeout."
    elif launcher.carries_output and rank != HUB:
        hint = "The launcher may have done that. MPICH's does when it cannot write the output."
    cause = job.cause(v.NODE_LOST, codes.LOST, event.message, rank, hint=hint)
    if rank == HUB and isinstance(job.stage, stages.Running):
        # scancel kills the batch script's processes while its TERM is on its way to the ranks.
        launcher.front_loss = launcher.front_loss or cause
        wait = min(_SIGNAL_WAIT, job.settings.term_grace / 2)
        if job.stop.is_heeded:  # the ranks may be saving
            wait = max(wait, job.stop.noticed_at + job.settings.checkpoint_timeout - job.now)
        launcher.orphaned_at = min(launcher.orphaned_at, job.now + wait)
        return
    blaming.certain_departures(job)
    job.findings.add(cause)
    if rank != HUB:
        rollcall.tell_task(job)
    can_save = job.task.runs and rank != 0 if job.settings.serve else job.roster.running
    if isinstance(job.stage, stages.Saving) and can_save:
        rollcall.hear(job, rank)
    elif not (rank == HUB and job.stop.signum):
        ending.begin(job)


def launcher_never_started(job: State, _: int, event: p.LauncherExited) -> None:
    job.launcher.may_start_more = False
    message = f"{event.name} exited with {event.code} before all ranks began"
    hint = "Its own message, above, should say why."
    ending.abort(job, Cause(v.SETUP_FAILED, codes.CANNOT_START, message, hint=hint))


def lose_launcher(job: State, _: int, event: p.LauncherExited) -> None:
    _fail(job, HUB, p.Lost(f"{event.name} exited with {event.code} while the job ran"))


def note_launcher_exit(job: State, _: int, event: p.LauncherExited) -> None:
    job.launcher.may_start_more = False
    judge_launcher(job, event)
    ending.finish_if_clean(job)


def judge_launcher(job: State, event: p.LauncherExited) -> None:
    """One that fails though its ranks have succeeded may not have written their output."""
    is_success = not (job.findings.causes or job.stop.notice)
    if job.launcher.carries_output and event.code and is_success:
        message = f"{event.name} exited with {event.code}, though every rank had succeeded"
        hint = "Its own message, above, should say why. Some output may be lost."
        job.findings.add(Cause(v.OUTPUT_FAILED, event.code, message, hint=hint))
