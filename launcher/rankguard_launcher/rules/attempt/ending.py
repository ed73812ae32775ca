"""The way into Ending, from any stage, and from there to Done."""

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.rules.attempt import blaming, stages
from rankguard_launcher.rules.attempt.state import State

KILL_WAIT = 0.7  # for word from a supervisor after its KILL
_LOSS_WAIT = 2.0  # for the ping at which a silence is noticed


def begin(attempt: State, *_: object) -> None:
    if attempt.is_ending:
        return
    findings = attempt.findings
    if attempt.launcher.front_loss:
        findings.add(attempt.launcher.front_loss)
    blaming.everything(attempt)
    attempt.begin_shutdown(attempt.now)
    answer_by = attempt.now + attempt.settings.term_grace + KILL_WAIT
    attempt.stage = stages.Ending(attempt.roster.reachable - attempt.roster.clean, set(), answer_by)
    finalized = attempt.roster.one_finalized and all(
        c.kind == v.TASK_FAILED for c in findings.causes
    )
    patience = max(attempt.shutdown_by - attempt.now, 0)
    has_succeeded = not (findings.causes or attempt.settings.serve)
    order = p.Terminate(patience, finalized, findings.has(v.STALL), has_succeeded)
    has_failed = findings.verdict().status == "FAILED"
    may_restart = attempt.may_be_followed and bool(findings.causes)
    attempt.order(order.replace(has_failed=has_failed, may_restart=may_restart))
    finish_if_clean(attempt)


def abort(attempt: State, cause: Cause) -> None:
    is_repeat = cause.kind == v.SETUP_FAILED and attempt.findings.has(v.SETUP_FAILED)
    if not is_repeat:  # every rank tends to report the same
        attempt.findings.add(cause)
    begin(attempt)


def fail(attempt: State, rank: int, event: p.Failed) -> None:
    abort(
        attempt,
        attempt.cause(event.kind, event.code, event.message, rank, event.detail, event.hint),
    )


def time_out(attempt: State, what: str, setting: str, rank: int | None = None) -> None:
    blaming.everything(attempt)
    message = f"{what} {text.duration(getattr(attempt.settings, setting))}"
    hint = f"If it only needs longer, raise --{setting.replace('_', '-')}."
    abort(attempt, attempt.cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint))


def shutdown_is_late(attempt: State, *_: object) -> None:
    attempt.shutdown_by = attempt.now  # the hub itself may have been held up
    if attempt.task.runs:
        holdout = "the task had not exited"
    elif not attempt.roster.all_ready:
        holdout = attempt.roster.late_ranks()[1]
    elif attempt.roster.running:
        holdout = f"the servers on {text.ranks(attempt.roster.running)} had not stopped"
    else:
        holdout = "the stop helper had not exited"
    time_out(attempt, f"{holdout} after", "stop_timeout")


def grant_time(attempt: State, rank: int, event: p.NeedsTime) -> None:
    stage = _stage(attempt)
    stage.finishing.add(rank)
    attempt.is_unfinished |= event.is_unfinished
    if event.needs:
        attempt.shutdown_by = max(attempt.shutdown_by, attempt.now + event.needs)
        if stage.is_extended:
            attempt.stage = stage.replace(until=_last_moment(attempt))


def _last_moment(attempt: State) -> float:
    return attempt.shutdown_by + attempt.settings.term_grace + KILL_WAIT


def note_clean(attempt: State, rank: int, event: p.CleanedUp) -> None:
    findings, host = attempt.findings, attempt.roster.host(rank)
    attempt.roster.clean.add(rank)
    findings.in_doubt.pop(host, None)  # the host's last look holds
    if event.in_doubt:
        findings.in_doubt[host] = event.in_doubt
    if event.ports:
        attempt.roster.note_ports(*event.ports)
    findings.left += [f"{process} on {host}" for process in event.left]
    findings.stuck += [f"{process} on {host}" for process in event.stuck]
    if event.unusable:
        attempt.unusable[rank] = event.unusable
    findings.ended += [f"{process} on {host}" for process in event.ended]
    if event.cut:
        message = f"{text.some(event.cut)} was ended in the middle of its work"
        hint = "End the script with `wait`, or raise --stop-timeout."
        findings.add(attempt.cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint))
    if event.output_lost and not findings.causes:
        message = "its output had not been read by the shutdown deadline"
        hint = "Some output is lost. Check the program that reads it, or raise --stop-timeout."
        findings.add(attempt.cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint))
    if isinstance(attempt.stage, stages.Ending):
        attempt.stage.unclean.discard(rank)
        finish_if_clean(attempt)


def gives_up_at(attempt: State) -> float:
    """A rank that is given up rules a restart out. So before one, it must answer or be lost."""
    stage = _stage(attempt)
    is_awaited = attempt.is_to_be_followed and attempt.now >= stage.until and _overdue(stage)
    return stage.until + (attempt.settings.peer_timeout + _LOSS_WAIT if is_awaited else 0)


def _overdue(stage: stages.Ending) -> set[int]:
    """Those that have said nothing; and in the end those that asked for time, too."""
    return stage.unclean if stage.is_extended else stage.unclean - stage.finishing


def give_up(attempt: State, *_: object) -> None:
    stage = _stage(attempt)
    for rank in sorted(_overdue(stage)):
        stage.unclean.remove(rank)
        attempt.roster.fates.setdefault(rank, "did not answer")
        attempt.findings.left.append(f"the processes of rank {rank}, whose host did not answer")
    attempt.stage = stage.replace(until=_last_moment(attempt), is_extended=True)
    attempt.launcher.may_start_more = False
    finish_if_clean(attempt)


def finish_if_clean(attempt: State) -> None:
    nobody_to_come = attempt.roster.all_joined or not attempt.launcher.may_start_more
    if isinstance(attempt.stage, stages.Ending) and not attempt.stage.unclean and nobody_to_come:
        attempt.stage = stages.Done()


def _stage(attempt: State) -> stages.Ending:
    assert isinstance(attempt.stage, stages.Ending)
    return attempt.stage
