"""The way into Ending, from any stage, and from there to Done."""

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.rules.job import blaming, stages
from rankguard_launcher.rules.job.state import State

KILL_WAIT = 0.7  # for word from a supervisor after its KILL
_LOSS_WAIT = 2.0  # for the beat at which a silence is noticed


def begin(job: State, *_: object) -> None:
    if job.is_ending:
        return
    findings = job.findings
    if job.launcher.front_loss:
        findings.add(job.launcher.front_loss)
    blaming.everything(job)
    job.begin_shutdown(job.now)
    answer_by = job.now + job.settings.term_grace + KILL_WAIT
    job.stage = stages.Ending(job.roster.reachable - job.roster.clean, set(), answer_by)
    finalized = job.roster.one_finalized and all(c.kind == v.TASK_FAILED for c in findings.causes)
    patience = max(job.shutdown_by - job.now, 0)
    has_succeeded = not (findings.causes or job.settings.serve)
    job.order(p.Terminate(patience, finalized, findings.has(v.STALL), has_succeeded))
    finish_if_clean(job)


def abort(job: State, cause: Cause) -> None:
    is_repeat = cause.kind == v.SETUP_FAILED and job.findings.has(v.SETUP_FAILED)
    if not is_repeat:  # every rank tends to report the same
        job.findings.add(cause)
    begin(job)


def fail(job: State, rank: int, event: p.Failed) -> None:
    abort(job, job.cause(event.kind, event.code, event.message, rank, event.detail, event.hint))


def time_out(job: State, what: str, setting: str, rank: int | None = None) -> None:
    blaming.everything(job)
    message = f"{what} {text.duration(getattr(job.settings, setting))}"
    hint = f"If it only needs longer, raise --{setting.replace('_', '-')}."
    abort(job, job.cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint))


def shutdown_is_late(job: State, *_: object) -> None:
    job.shutdown_by = job.now  # the hub itself may have been held up
    if job.task.runs:
        holdout = "the task had not exited"
    elif not job.roster.all_ready:
        holdout = job.roster.laggards()[1]
    elif job.roster.running:
        holdout = f"the servers on {text.ranks(job.roster.running)} had not stopped"
    else:
        holdout = "the stop helper had not exited"
    time_out(job, f"{holdout} after", "stop_timeout")


def grant_time(job: State, rank: int, event: p.Finishing) -> None:
    stage = _stage(job)
    stage.finishing.add(rank)
    job.is_unfinished |= event.is_unfinished
    if event.needs:
        job.shutdown_by = max(job.shutdown_by, job.now + event.needs)
        if stage.is_extended:
            job.stage = stage.replace(until=_last_moment(job))


def _last_moment(job: State) -> float:
    return job.shutdown_by + job.settings.term_grace + KILL_WAIT


def note_clean(job: State, rank: int, event: p.Clean) -> None:
    findings, host = job.findings, job.roster.host(rank)
    job.roster.clean.add(rank)
    findings.in_doubt.pop(host, None)  # the host's last look holds
    if event.in_doubt:
        findings.in_doubt[host] = event.in_doubt
    if event.ports:
        job.roster.note_ports(*event.ports)
    findings.left += [f"{process} on {host}" for process in event.left]
    findings.ended += [f"{process} on {host}" for process in event.ended]
    if event.cut:
        message = f"{text.some(event.cut)} was ended in the middle of its work"
        hint = "End the script with `wait`, or raise --stop-timeout."
        findings.add(job.cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint))
    if event.output_lost and not findings.causes:
        message = "its output had not been read by the shutdown deadline"
        hint = "Some is lost. Check what reads it, or raise --stop-timeout."
        findings.add(job.cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint))
    if isinstance(job.stage, stages.Ending):
        job.stage.unclean.discard(rank)
        finish_if_clean(job)


def gives_up_at(job: State) -> float:
    """A rank that is given up rules a restart out. So before one, it must answer or be lost."""
    stage = _stage(job)
    is_awaited = job.is_to_be_followed and job.now >= stage.until and _overdue(stage)
    return stage.until + (job.settings.peer_timeout + _LOSS_WAIT if is_awaited else 0)


def _overdue(stage: stages.Ending) -> set[int]:
    """Those that have said nothing; and in the end those that asked for time, too."""
    return stage.unclean if stage.is_extended else stage.unclean - stage.finishing


def give_up(job: State, *_: object) -> None:
    stage = _stage(job)
    for rank in sorted(_overdue(stage)):
        stage.unclean.remove(rank)
        job.roster.fates.setdefault(rank, "did not answer")
        job.findings.left.append(f"whatever rank {rank} still runs: it did not answer")
    job.stage = stage.replace(until=_last_moment(job), is_extended=True)
    job.launcher.may_start_more = False
    finish_if_clean(job)


def finish_if_clean(job: State) -> None:
    nobody_to_come = job.roster.all_joined or not job.launcher.may_start_more
    if isinstance(job.stage, stages.Ending) and not job.stage.unclean and nobody_to_come:
        job.stage = stages.Done()


def _stage(job: State) -> stages.Ending:
    assert isinstance(job.stage, stages.Ending)
    return job.stage
