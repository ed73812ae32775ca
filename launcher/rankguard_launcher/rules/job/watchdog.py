"""Progress, and what is done about a stall."""

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.rules.job import blaming, ending
from rankguard_launcher.rules.job.state import State

DIAGNOSIS_WAIT = 1.0


def note_progress(job: State, rank: int, event: p.Progress) -> None:
    if rank == 0 and not job.settings.each:
        job.stall.busy = event.busy
    job.stall.restart(job.now, event.advanced)


def note_phases(job: State, rank: int, event: p.Phases) -> None:
    job.stall.set_phase_timeout(rank, event.stall_timeout)
    job.stall.restart(job.now)
    if event.stall_timeout and event.stall_timeout < job.stall.shortest_phase_timeout:
        job.stall.shortest_phase_timeout = event.stall_timeout
        job.order(p.Phases([], event.stall_timeout))  # every rank must look as often


def stalled(job: State, *_: object) -> None:
    job.stall.silence()
    job.order(p.Diagnose())
    if job.settings.stall_action == "abort":
        blaming.certain_departures(job)
        blaming.batches(job, job.now)
        job.findings.settle()  # ranks that wait for a failed one are not the cause
        hint = "If it was only slow, raise --stall-timeout or call heartbeat() more often."
        job.findings.add(Cause(v.STALL, codes.STALLED, _message(job), hint=hint))
        job.stall.diagnosed_by = job.now + DIAGNOSIS_WAIT


def diagnosed(job: State, _: int, found: p.Diagnosed) -> None:
    why, causes = f"; {found.why}" if found.why else "", job.findings.causes
    if job.settings.stall_action == "warn":
        job.order(p.Say(f"{_message(job)}{why}\n{found.detail}".rstrip()))
        return
    for number, cause in enumerate(causes):
        if cause.kind == v.STALL and cause.rank is None:
            message = cause.message + why
            causes[number] = job.cause(
                v.STALL, cause.code, message, found.rank, found.detail, cause.hint
            )
    ending.begin(job)


def _message(job: State) -> str:
    return f"no progress for {text.duration(job.stall.timeout)}"
