"""The checks that several cases make of a job under rankguard."""

from gpu.environment import CHECKOUT
from gpu.job import plan
from gpu.results import CannotGoOn

_PROMPTLY = 20  # seconds; less than the stop timeout, so a job that waits for that fails


def running(case, job, attempt=1):
    """Waits for the ranks to pause, and returns their pids."""
    notes = job.await_pause(attempt)
    hooks = {note["hook"] for note in notes}
    is_ours = all(hook and hook.startswith(f"{CHECKOUT}/server/") for hook in hooks)
    case.result.check(is_ours, "this checkout's start-up hook in every rank", hooks)
    pids = {note["pid"] for note in notes}
    job.gpu_use.check_running(pids)
    return pids


def ending(case, job, codes, status, kind=None):
    record, result = job.record, case.result
    result.check(job.code in codes, f"exit code {' or '.join(map(str, codes))}", job.ending())
    result.equal("the record's exit code", record.get("exit_code"), job.code)
    result.equal("the record's status", record.get("status"), status)
    result.equal("the kind of cause", (record.get("cause") or {}).get("kind"), kind)
    result.equal("the record's list of processes left", record.get("left_running"), [])


def blame(case, job, *words):
    """The cause names the faulty rank, and its message or stack has these words."""
    cause = job.record.get("cause") or {}
    case.result.equal("the rank that is blamed", cause.get("rank"), plan.FAULTY_RANK)
    said = f"{cause.get('message')}\n{cause.get('detail')}"
    for word in words:
        case.result.check(word in said, f"{word!r} in the cause", repr(cause.get("message")))


def prompt_end(case, job, timeout=0):
    """`timeout` is how long the fault is meant to go unnoticed."""
    if not (fault := plan.read_note(job.folder / "fault")):
        raise CannotGoOn(f"the job ended before its fault: {job.ending()}")
    took, limit = job.ended_at - fault["at"], timeout + _PROMPTLY
    case.result.check(took <= limit, f"the end within {limit} s of the fault", f"{took:.0f} s")


def same_weights(case, job, reference):
    expected = reference.of_ranks("weights")[:1] * plan.RANKS
    if None in expected:
        raise CannotGoOn("the run under torchrun left no weights to compare with")
    case.result.equal("each rank's final weights", job.of_ranks("weights"), expected)


def resumed_at(case, job, step):
    case.result.equal("the step of the checkpoint", job.of_ranks("resumed_at"), [step] * plan.RANKS)
