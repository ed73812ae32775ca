"""The cases. Each runs the training job, disturbs it in one way, and checks what rankguard did."""

import re
import signal
import time
from functools import partial

from gpu import expect, standbys
from gpu.gpu_use import NEEDS_GPU
from gpu.job import plan
from gpu.results import CannotGoOn

_STALL_TIMEOUT = 10
# rankguard reads a rank's counters every 5 s, and NCCL's recorder if they have not changed.
_LONG_CAPTURE = 11
_LAST_SAVE = plan.FAULT_STEP // plan.SAVE_EVERY * plan.SAVE_EVERY
_under_torchrun = {}  # finished jobs, by workload


def undisturbed(case, workload="ddp"):
    if workload not in _under_torchrun:
        _under_torchrun[workload] = case.torchrun(workload)
    return _under_torchrun[workload]


def healthy(case, workload, pause=0):
    reference = undisturbed(case, workload)
    with case.rankguard(workload) as job:
        expect.running(case, job)
        time.sleep(pause)
        job.go_on()
    expect.ending(case, job, [0], "FINISHED")
    expect.same_weights(case, job, reference)
    lines, theirs = job.printed_steps(), reference.printed_steps()
    is_same = lines == theirs and len(lines) == plan.RANKS * plan.STEPS
    found = f"{len(lines)} lines, of which {len(set(lines) - set(theirs))} differ"
    case.result.check(is_same, "a line for each rank and step, as under torchrun", found)
    said = [line for line in job.text("stderr").splitlines() if line.startswith("rankguard:")]
    case.result.equal("rankguard's messages", said, [])
    if losses := job.of_ranks("losses")[0]:
        # Equal weights would prove nothing if the steps after the pause had not trained.
        early, last = losses[plan.PAUSE_AFTER], losses[-1]
        case.result.check(last < early / 2, "the loss to halve", f"{early:.3g}, then {last:.3g}")


def graph(case):
    if not case.machine.on_gpu:
        case.result.skip("a CUDA graph is captured and replayed", NEEDS_GPU)
    healthy(case, "graph", pause=_LONG_CAPTURE if case.machine.on_gpu else 0)


def run_to_failure(case, fault, *flags):
    with case.rankguard("ddp", fault, flags=flags) as job:
        expect.running(case, job)
        job.go_on()
    return job


def crash(case):
    job = run_to_failure(case, "crash")
    expect.ending(case, job, [1], "FAILED", "task-failed")
    expect.blame(case, job, "fails on purpose", "raise_error")
    expect.prompt_end(case, job)
    if case.machine.on_gpu:
        is_cleared = job.record["attempts"][0].get("gpus_are_well")
        case.result.check(is_cleared, "the GPUs to report no fault", job.record.get("hardware"))
    else:
        case.result.skip("the GPUs report no fault", NEEDS_GPU)


def xid(case):
    job = run_to_failure(case, "xid")
    expect.ending(case, job, [1, 128 + signal.SIGABRT], "FAILED", "task-failed")
    if case.machine.on_gpu:
        expect.blame(case, job, "(Xid ", "This is a bug in the program")
    else:
        case.result.skip("an illegal address is called a bug of the program's", NEEDS_GPU)


def slow(case):
    release = tuple(map(int, case.machine.versions["PyTorch"].split(".")[:2]))
    if release < ((2, 15) if case.machine.on_gpu else (2, 13)):
        case.result.skip("a slow rank is named", "this PyTorch has no recorder that we may read")
        return
    with case.rankguard("ddp", "slow") as job:
        named = job.until(lambda: job.record.get("slow_ranks"), "a slow rank was named")
        job.process.send_signal(signal.SIGTERM)
    case.result.equal("the slow ranks", [one["rank"] for one in named], [plan.FAULTY_RANK])


def kill(case):
    job = run_to_failure(case, "kill")
    expect.ending(case, job, [128 + signal.SIGKILL], "FAILED", "task-failed")
    expect.blame(case, job, "KILL")
    expect.prompt_end(case, job)


def stall(case, fault, function):
    flags = "--stall-timeout", f"{_STALL_TIMEOUT}s", "--stall-start-timeout", "5m"
    job = run_to_failure(case, fault, *flags, "--stall-action", "abort")
    expect.ending(case, job, [123], "FAILED", "stall")
    expect.blame(case, job, "did not arrive", function)
    expect.prompt_end(case, job, _STALL_TIMEOUT)


def kernel(case):
    if not case.machine.on_gpu:
        case.result.skip("a kernel that never returns is ended", NEEDS_GPU)
    stall(case, "kernel", "run_endless_kernel")


def timeout(case):
    job = run_to_failure(case, "timeout", "--stall-timeout", "off")
    if case.machine.on_gpu:
        # The watchdog aborts the process, unless the main thread raises first.
        codes, words = [128 + signal.SIGABRT, 1], "operation timeout|[Oo]peration timed out"
        has_said = re.search(words, job.text("stderr"))
        case.result.check(has_said, "NCCL to say that it timed out", "no such line")
    else:
        codes = [1]
        case.result.skip("NCCL's watchdog ends the rank that waits", NEEDS_GPU)
    expect.ending(case, job, codes, "FAILED", "task-failed")
    expect.blame(case, job, "did not arrive", "timed out", "hang_on_host")
    expect.prompt_end(case, job, plan.COLLECTIVE_TIMEOUT)


def term(case):
    reference = undisturbed(case)
    with case.rankguard("ddp", "term") as job:
        expect.running(case, job)
        job.process.send_signal(signal.SIGTERM)
    expect.ending(case, job, [128 + signal.SIGTERM], "KILLED", "signal")
    if not (checkpoint := job.folder / plan.CHECKPOINT).exists():
        raise CannotGoOn("the job saved nothing after TERM")
    with case.rankguard("ddp", name="resumed", checkpoint=checkpoint) as resumed:
        expect.running(case, resumed)
        resumed.go_on()
    expect.ending(case, resumed, [0], "FINISHED")
    expect.resumed_at(case, resumed, plan.PAUSE_AFTER)
    expect.same_weights(case, resumed, reference)


def restart(case, is_warm, fault="kill"):
    reference = undisturbed(case)
    flags = ["--max-restarts", "1", "--restart-delay", "0"] + ["--warm"] * is_warm
    with case.rankguard("ddp", fault, flags=flags) as job:
        if is_warm:
            waiting = standbys.await_loaded(job, {note["pid"] for note in job.await_pause()})
        expect.running(case, job)
        job.go_on()
        second_ranks = expect.running(case, job, attempt=2)
        job.go_on(attempt=2)
    expect.ending(case, job, [0], "FINISHED")
    attempts = job.record["attempts"]
    codes = [attempt["exit_code"] for attempt in attempts]
    case.result.equal("the attempts' exit codes", codes, [128 + signal.SIGKILL, 0])
    expect.resumed_at(case, job, _LAST_SAVE)
    expect.same_weights(case, job, reference)
    if is_warm:
        case.result.equal("the new ranks' pids", second_ranks, waiting)
        last = attempts[-1]
        case.result.check(last.get("warm"), "a warm restart", repr(last.get("cold_because")))


CASES = {
    "ddp": partial(healthy, workload="ddp"),
    "fsdp": partial(healthy, workload="fsdp"),
    "graph": graph,
    "crash": crash,
    "kill": kill,
    "hang": partial(stall, fault="hang", function="hang_on_host"),
    "kernel": kernel,
    "timeout": timeout,
    "term": term,
    "cold-restart": partial(restart, is_warm=False),
    "warm-restart": partial(restart, is_warm=True),
    "slow-death": partial(restart, is_warm=False, fault="heavy"),
    "xid": xid,
    "slow-rank": slow,
}
