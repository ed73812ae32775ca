"""Progress, and what is done about a stall."""

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.rules.job import blaming, ending
from rankguard_launcher.rules.job.state import State

DIAGNOSIS_WAIT = p.SURVEY_TIME[p.STALLED] + 0.5
_REMEDIES = {
    p.HEARTBEATS: " or call heartbeat() more often",
    p.COLLECTIVES: ", or name the lines that show progress with --progress-pattern",
    p.OUTPUT: " or print more often",
}


def note_progress(job: State, rank: int, event: p.Progress) -> None:
    stall, before = job.stall, job.stall.sources.current
    if event.source:
        stall.sources.heard[event.source] += 1
        _follow_source(job, before)
    elif rank == 0 and job.settings.serve:
        stall.busy = event.busy
    if event.source in ("", stall.sources.current):
        stall.restart(job.now)
        if event.advanced:
            stall.advance(job.now, event.source)
            if event.source != p.OUTPUT or not stall.sources.may_heartbeat:
                job.headway.note(job.now, event.source)
    if not stall.busy:
        stall.rest()


def note_group(job: State, rank: int, event: p.Grouped) -> None:
    sources, before = job.stall.sources, job.stall.sources.current
    sources.size = job.roster.size or 1
    (sources.grouped.add if event.on else sources.grouped.discard)(rank)
    _follow_source(job, before)


def note_import(job: State, *_: object) -> None:
    job.stall.sources.may_heartbeat = True


def _follow_source(job: State, before: str) -> None:
    if job.stall.sources.current != before:
        job.stall.change_source(job.now)


def note_phases(job: State, rank: int, event: p.Phases) -> None:
    job.stall.set_phase_timeout(rank, event.stall_timeout)
    job.stall.restart(job.now)
    if event.stall_timeout and event.stall_timeout < job.stall.shortest_phase_timeout:
        job.stall.shortest_phase_timeout = event.stall_timeout
        job.order(p.Phases([], event.stall_timeout))  # every rank must look as often


def note_pause(job: State, *_: object) -> None:
    job.stall.restart(job.now)
    job.stall.rest()
    if "pause" not in job.troubles:
        job.troubles.add("pause")
        job.order(p.Say("every rank seems to be stopped, as by SIGSTOP; waiting for them to go on"))


def stalled(job: State, *_: object) -> None:
    stall = job.stall
    stall.silence()
    job.order(p.Diagnose(p.STALLED if stall.ends_job else p.WARNING))
    stall.finding = (
        f"no progress for {text.duration(stall.timeout)}, going by {stall.sources.current}"
    )
    if stall.ends_job:
        blaming.certain_departures(job)
        blaming.batches(job, job.now)
        job.findings.settle()  # ranks that wait for a failed one are not the cause
        remedy = _REMEDIES.get(stall.sources.current, "")
        hint = f"If it was only slow, raise --stall-timeout{remedy}."
        job.findings.add(Cause(v.STALL, codes.STALLED, stall.finding, hint=hint))
        stall.diagnosed_by = job.now + DIAGNOSIS_WAIT


def diagnosed(job: State, _: int, found: p.Diagnosed) -> None:
    why = f"; {found.why}" if found.why else ""
    if found.purpose == p.TIMEOUT:
        job.timeouts.hear(found)
    elif found.purpose == p.WARNING:
        suspect = job.naming(found, Cause(v.STALL, 0, ""))
        host = f" (on {suspect.host})" if suspect.host and why else ""
        warning = f"{job.stall.finding}{why}{host}. The job goes on."
        job.order(p.Say(f"{warning}\n{found.detail}".rstrip()))
    else:
        job.findings.causes[:] = [
            job.naming(found, cause.replace(message=cause.message + why))
            if cause.kind == v.STALL and cause.rank is None
            else cause
            for cause in job.findings.causes
        ]
        ending.begin(job)


def warn_once(job: State, rank: int, event: p.Trouble) -> None:
    if event.topic not in job.troubles:
        job.troubles.add(event.topic)
        job.order(p.Say(f"rank {rank} on {job.roster.host(rank)}: {event.text}"))


def note_cold(job: State, rank: int, event: p.Cold) -> None:
    job.cold_because = job.cold_because or f"rank {rank}: {event.why}"
