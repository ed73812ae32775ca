"""Progress, and what is done about a stall."""

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.rules.attempt import blaming, devices, ending
from rankguard_launcher.rules.attempt.state import State

DIAGNOSIS_WAIT = p.SURVEY_TIME[p.STALLED] + 0.5
_REMEDIES = {
    p.HEARTBEATS: " or call heartbeat() more often",
    p.COLLECTIVES: ", or name the lines that show progress with --progress-pattern",
    p.OUTPUT: " or print more often",
}


def note_progress(attempt: State, rank: int, event: p.Progress) -> None:
    stall, before = attempt.stall, attempt.stall.sources.current
    if event.source == p.MAIN_OUTPUT:
        if stall.sources.all_have_printed(rank):
            stall.restart(attempt.now)
        return
    if event.source:
        stall.sources.heard[event.source] += 1
        _follow_source(attempt, before)
    elif rank == 0 and attempt.settings.sees_batches:
        stall.busy = event.busy
    if event.source in ("", stall.sources.current):
        stall.restart(attempt.now)
        if event.advanced:
            stall.advance(attempt.now, event.source)
            devices.forget_outlived(attempt)
            if event.source != p.OUTPUT or not stall.sources.may_heartbeat:
                attempt.progress_span.note(attempt.now, event.source, rank)
    if not stall.busy:
        stall.rest()


def note_group(attempt: State, rank: int, event: p.ProcessGroup) -> None:
    sources, before = attempt.stall.sources, attempt.stall.sources.current
    sources.size = attempt.roster.size or 1
    (sources.grouped.add if event.on else sources.grouped.discard)(rank)
    (sources.ungrouped.discard if event.on else sources.ungrouped.add)(rank)
    _follow_source(attempt, before)


def note_import(attempt: State, *_: object) -> None:
    attempt.stall.sources.may_heartbeat = True


def _follow_source(attempt: State, before: str) -> None:
    if attempt.stall.sources.current != before:
        attempt.stall.change_source(attempt.now)


def note_phases(attempt: State, rank: int, event: p.Phases) -> None:
    attempt.stall.set_phase_timeout(rank, event.stall_timeout)
    attempt.stall.restart(attempt.now)
    if event.stall_timeout and event.stall_timeout < attempt.stall.shortest_phase_timeout:
        attempt.stall.shortest_phase_timeout = event.stall_timeout
        attempt.order(p.Phases([], event.stall_timeout))  # every rank must look as often


def note_pause(attempt: State, *_: object) -> None:
    attempt.stall.restart(attempt.now)
    attempt.stall.rest()
    if "pause" not in attempt.troubles:
        attempt.troubles.add("pause")
        attempt.order(
            p.Say("every rank seems to be stopped, as by SIGSTOP; waiting for them to go on")
        )


def stalled(attempt: State, *_: object) -> None:
    stall = attempt.stall
    stall.silence()
    attempt.order(p.Diagnose(p.STALLED if stall.ends_job else p.WARNING))
    stall.finding = (
        f"no progress for {text.duration(stall.timeout)}, judging by {stall.sources.current}"
    )
    if stall.ends_job:
        blaming.certain_departures(attempt)
        blaming.batches(attempt, attempt.now)
        attempt.findings.settle()  # ranks that wait for a failed one are not the cause
        remedy = _REMEDIES.get(stall.sources.current, "")
        hint = f"If it was only slow, raise {stall.flag}{remedy}."
        attempt.findings.add(Cause(v.STALL, codes.STALLED, stall.finding, hint=hint))
        stall.diagnosed_by = attempt.now + DIAGNOSIS_WAIT


def diagnosed(attempt: State, _: int, found: p.Diagnosed) -> None:
    why = f"; {found.why}" if found.why else ""
    if found.purpose == p.TIMEOUT:
        attempt.timeouts.hear(found)
    elif found.purpose == p.WARNING:
        suspect = attempt.naming(found, Cause(v.STALL, 0, ""))
        host = f" (on {suspect.host})" if suspect.host and why else ""
        warning = f"{attempt.stall.finding}{why}{host}. The job goes on."
        lines = warning, devices.explanation(attempt), found.detail, found.hint
        attempt.order(p.Say("\n".join(filter(None, lines))))
    else:
        attempt.findings.causes[:] = [
            attempt.naming(found, _explained(cause, why, found))
            if cause.kind == v.STALL and cause.rank is None
            else cause
            for cause in attempt.findings.causes
        ]
        ending.begin(attempt)


def _explained(cause: Cause, why: str, found: p.Diagnosed) -> Cause:
    hint = "Compare the calls, peers and tags of these ranks." if found.cycle else cause.hint
    return cause.replace(message=cause.message + why, hint=f"{hint} {found.hint}".strip())


def warn_once(attempt: State, rank: int, event: p.Warn) -> None:
    if event.topic not in attempt.troubles:
        attempt.troubles.add(event.topic)
        attempt.order(p.Say(f"rank {rank} on {attempt.roster.host(rank)}: {event.text}"))


def note_cold(attempt: State, rank: int, event: p.ColdStart) -> None:
    attempt.cold_because = attempt.cold_because or f"rank {rank}: {event.why}"
