"""Turning failures into causes, in the order in which they happened. No stage changes here."""

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.rules.job.departures import Departure, Kind
from rankguard_launcher.rules.job.state import State, Suspects

ECHO_WAIT = 1.0  # for the real failure, after one that looks like its consequence
ROLL_CALL_WAIT = 0.5


def everything(job: State) -> None:
    suspects(job)
    batches(job, job.now)
    task(job)


def suspects(job: State) -> None:
    hints = job.departures.evidence(job.now, certain=not job.suspects.ends)
    ends = {rank: hint.end for rank, hint in hints.items()} | job.suspects.ends
    job.suspects = Suspects()
    for number, hint in hints.items():
        if hint.kind is Kind.COMMAND and not job.stop.signum:
            job.begin_shutdown(hint.since)  # it has had part of the stop timeout already
        job.departures.forget(number)
        job.roster.fates.setdefault(number, "failed")
    if ends:  # a batch that failed just before may have failed of the same death
        batches(job, job.now - ECHO_WAIT - ROLL_CALL_WAIT)
    for number in sorted(ends, key=lambda n: _innocence(ends[n], hints.get(n))):
        if ends[number].echo and job.findings.causes:
            job.roster.fates[number] = "lost a connection to a failed rank"
        elif not is_of_signal(job, ends[number]):
            rank(job, number, ends[number])


def _innocence(end: p.Ended, hint: Departure | None) -> tuple[bool, ...]:
    """A rank that announced its failure was held alive with its sockets open, until a roll call had
    shown whether it was the first. If it was not, it cannot have brought down one that died without
    a word. Nobody gets SIGKILL from a broken connection."""
    return end.echo, not (hint and hint.first), end.code != 137, bool(hint) or not end.gone


def certain_departures(job: State) -> None:
    """Before another cause is entered, since they came earlier."""
    if job.departures.evidence(job.now, certain=True):
        suspects(job)


def rank(job: State, number: int, end: p.Ended) -> None:
    findings, serve = job.findings, job.settings.serve
    if not serve and not _is_victim_of_a_loss(findings, end):
        findings.own_status = findings.own_status or end.code
    how = end.how if end.code else f"{end.how} before it was asked to stop"
    cause = job.cause(
        v.RANK_DIED if serve else v.TASK_FAILED, end.code or 1, how, number, end.detail
    )
    findings.add(cause if end.inner_rank is None else cause.replace(rank=end.inner_rank))
    job.departures.forget(number)


def _is_victim_of_a_loss(findings: v.Findings, end: p.Ended) -> bool:
    """An MPI library that misses a peer aborts with a code of its own choice."""
    is_first = any(c.kind == v.NODE_LOST and c.rank is not None for c in findings.causes[:1])
    return is_first or (end.code == 1 and findings.has(v.NODE_LOST))


def absentee(job: State) -> None:
    """If the first cause is a timeout, name the rank that it waited for, or nobody."""
    causes = job.findings.causes
    if causes and (found := job.timeouts.take(causes[0])):
        message = f"{found.why or 'no rank stands out'}; rank {causes[0].rank} timed out"
        hint = "If it was only slow, raise the timeout of the process group or the store."
        cause = job.naming(found, causes[0].replace(message=message, hint=hint))
        job.findings.precede(cause if found.rank is not None else cause.replace(detail=""))


def task(job: State) -> None:
    """Once, and after the failures that the task's may follow from."""
    end = job.task.end
    if not end or not end.code or job.task.is_blamed:
        return
    job.task.is_blamed = True
    if follows_from_a_loss(job, end):
        job.findings.own_status = 0
    elif end.batch and (batch := job.batches.get(end.batch)).cause:
        if not batch.blamed:
            job.findings.add(batch.blame())
    elif not is_of_signal(job, end):
        job.findings.add(job.cause(v.TASK_FAILED, end.code, f"the task {end.how}", 0))


def batches(job: State, failed_by: float) -> None:
    for batch in job.batches.unsettled():
        if batch.failed_at <= failed_by + 1e-6:
            job.findings.add(batch.blame())


def follows_from_a_loss(job: State, end: p.Ended) -> bool:
    return end.code == 1 and job.findings.has(v.RANK_DIED, v.NODE_LOST)


def is_of_signal(job: State, end: p.Ended) -> bool:
    return end.code - 128 in job.stop.signums
