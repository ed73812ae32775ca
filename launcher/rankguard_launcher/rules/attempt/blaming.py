"""Turning failures into causes, in the order in which they happened. No stage changes here."""

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.attempt.departures import Departure, Kind
from rankguard_launcher.rules.attempt.state import State, Suspects

REAL_CAUSE_WAIT = 1.0  # for the real failure, after one that looks like its consequence
ROLL_CALL_WAIT = 0.5
VICTIM = "lost a connection to a failed rank"


def everything(attempt: State) -> None:
    suspects(attempt)
    batches(attempt, attempt.now)
    task(attempt)


def suspects(attempt: State) -> None:
    hints = attempt.departures.evidence(attempt.now, certain=not attempt.suspects.ends)
    ends = {rank: hint.end for rank, hint in hints.items()} | attempt.suspects.ends
    attempt.suspects = Suspects()
    _look_for_leaver(attempt, ends)
    for number, hint in hints.items():
        if hint.kind is Kind.COMMAND and not attempt.stop.signum:
            attempt.begin_shutdown(hint.since)  # it has had part of the stop timeout already
        attempt.departures.forget(number)
        attempt.roster.fates.setdefault(number, "failed")
    if ends:  # a batch that failed just before may have failed of the same death
        batches(attempt, attempt.now - REAL_CAUSE_WAIT - ROLL_CALL_WAIT)
    for number in sorted(ends, key=lambda n: _blame_order(ends[n], hints.get(n))):
        if ends[number].by_peer and attempt.findings.causes:
            attempt.roster.fates[number] = VICTIM
        elif not is_of_signal(attempt, ends[number]):
            rank(attempt, number, ends[number])


def _look_for_leaver(attempt: State, ends: dict[int, p.Ended]) -> None:
    """If connections have closed and no rank has failed by itself, one may have finished early."""
    are_victims = ends and all(end.by_peer for end in ends.values()) and not attempt.findings.causes
    has_leaver = are_victims and attempt.stall.sources.ungrouped - ends.keys()
    if has_leaver and attempt.timeouts.note_cut_off(set(ends), attempt.now):
        attempt.order(p.Diagnose(p.TIMEOUT))


def _blame_order(end: p.Ended, hint: Departure | None) -> tuple[bool, ...]:
    """A rank that announced its failure was held alive with its sockets open, until a roll call had
    shown whether it was the first. If it was not, it cannot have brought down one that died without
    a word. Nobody gets SIGKILL from a broken connection."""
    return end.by_peer, not (hint and hint.first), end.code != 137, bool(hint) or not end.gone


def certain_departures(attempt: State) -> None:
    """Before another cause is entered, since they came earlier."""
    if attempt.departures.evidence(attempt.now, certain=True):
        suspects(attempt)


def rank(attempt: State, number: int, end: p.Ended) -> None:
    findings, serve = attempt.findings, attempt.settings.serve
    if not serve and not _is_victim_of_a_loss(findings, end):
        findings.own_status = findings.own_status or end.code
    how = end.how if end.code else f"{end.how} before it was asked to stop"
    cause = attempt.cause(
        v.RANK_DIED if serve else v.TASK_FAILED, end.code or 1, how, number, end.detail
    )
    if attempt.stop.is_heeded and attempt.stop.notice and how.startswith("exited with"):
        hint = f"If that is how it exits after it has saved, add --ok-after-notice {end.code}."
        cause = cause.replace(hint=hint)
    findings.add(cause if end.inner_rank is None else cause.replace(rank=end.inner_rank))
    attempt.departures.forget(number)


def _is_victim_of_a_loss(findings: v.Findings, end: p.Ended) -> bool:
    """An MPI library that misses a peer aborts with a code of its own choice."""
    is_first = any(c.kind == v.NODE_LOST and c.rank is not None for c in findings.causes[:1])
    return is_first or (end.code == 1 and findings.has(v.NODE_LOST))


def missing_rank(attempt: State) -> None:
    """If the first cause is a wait in vain, name the rank that it waited for, or nobody."""
    causes = attempt.findings.causes
    if causes and (found := attempt.timeouts.take(causes[0])):
        why = found.why or "rankguard cannot tell which rank is at fault"
        message = f"{why}; rank {causes[0].rank} timed out"
        hint = "If it was only slow, raise the timeout of the process group or the store."
        if not attempt.timeouts.has_timed_out(causes[0].rank):
            message = f"it left early: {found.why}"
            hint = "Every rank must make the same calls. Check that all have equally many batches."
        cause = attempt.naming(found, causes[0].replace(message=message, hint=hint))
        attempt.findings.precede(cause if found.rank is not None else cause.replace(detail=""))


def server_that_raised(attempt: State) -> None:
    """Put it in front of a failure that can have followed from it. The exit code stays."""
    causes = attempt.findings.causes
    if not (attempt.raised and causes and attempt.is_ending):
        return
    (number, event), first = next(iter(attempt.raised.items())), causes[0]
    attempt.raised.clear()
    is_abort = first.kind == v.RANK_DIED and (first.code == 1 or "MPI_Abort" in first.message)
    if is_abort or first.kind in (v.TASK_FAILED, v.STALL, v.DEADLINE, v.STOP_FAILED):
        cause = attempt.cause(first.kind, first.code, event.how, number, event.detail)
        attempt.findings.precede(cause)


def task(attempt: State) -> None:
    """Once, and after the failures that the task's may follow from."""
    end = attempt.task.end
    if not end or not end.code or attempt.task.is_blamed:
        return
    attempt.task.is_blamed = True
    if follows_from_a_loss(attempt, end):
        attempt.findings.own_status = 0
    elif end.batch and (batch := attempt.batches.get(end.batch)).cause:
        if not batch.blamed:
            attempt.findings.add(batch.blame())
    elif not is_of_signal(attempt, end):
        attempt.findings.add(attempt.cause(v.TASK_FAILED, end.code, f"the task {end.how}", 0))


def batches(attempt: State, failed_by: float) -> None:
    for batch in attempt.batches.unsettled():
        if batch.failed_at <= failed_by + 1e-6:
            attempt.findings.add(batch.blame())


def follows_from_a_loss(attempt: State, end: p.Ended) -> bool:
    return end.code == 1 and attempt.findings.has(v.RANK_DIED, v.NODE_LOST)


def is_of_signal(attempt: State, end: p.Ended) -> bool:
    return end.code - 128 in attempt.stop.signums
