"""Seeded random jobs with one or two faults at random moments, checked from outside.

A seed fixes the job, its faults and their moments; the machine's timing still varies.
"""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import psutil

from harness import BUILDS, Sandbox
from lab import Lab, is_possible

TIMEOUTS = {"stop": 20, "checkpoint": 4, "startup": 15, "peer": 5, "stall": 6}
FLAGS = [word for name, limit in TIMEOUTS.items() for word in (f"--{name}-timeout", str(limit))]
FLAGS += ["--shutdown-grace", "3", "--term-grace", "1"]
DEADLINE = sum(TIMEOUTS.values()) + 10
PROGRAM = """
    import ast
    faults = ast.literal_eval(sys.argv[1])
    def step(number):
        if fault := faults.get((me(), number)):
            mark("fired")
            raise ValueError("soak") if fault == "raise" else SystemExit(7)
        time.sleep(0.02), barrier()
    with rankguard.phase("work"):
        world = None if "RANK" in os.environ else rankguard.connect()
        for number in range(10):
            if rankguard.should_stop(number): break
            world.run(step, number) if world else step(number)
    mark(f"done{me()}")
    """
# What each fault does from outside, to which kind of process, and the codes that it may give.
OUTSIDE = {
    "kill rank": (signal.SIGKILL, "rank", {137}),
    "stop rank": (signal.SIGSTOP, "rank", {123, 124}),
    "term": (signal.SIGTERM, "guard", {143}),
    "int": (signal.SIGINT, "guard", {130}),
    "hup": (signal.SIGHUP, "guard", {129}),
    "notice": (signal.SIGUSR1, "guard", {0}),
    "kill guard": (signal.SIGKILL, "guard", {122}),
    "kill worker": (signal.SIGKILL, "worker", {122}),
}
CODES = {name: codes for name, (_, _, codes) in OUTSIDE.items()}
CODES |= {"raise": {1}, "exit": {1, 7}, "partition": {122, 124}}


def targets(job, kind):
    """A rankguard counts from when it has forked: before that it is Python starting up."""
    ours, ranks = [], []
    for process in job.survivors():
        with contextlib.suppress(psutil.Error):
            line, is_python = " ".join(process.cmdline()), "python" in process.exe()
            if is_python and "_RANKGUARD_JOB" in process.environ():
                ranks += [process] if "RANK" in process.environ() else []
            elif is_python and "rankguard" in line:
                ours.append((process, process.parent()))
    pairs = [(worker, guard) for worker, guard in ours if any(guard == each for each, _ in ours)]
    return ranks if kind == "rank" else [pair[kind == "guard"] for pair in pairs]


def inject(job, lab, fault, rng):
    if fault == "partition":
        lab.do("partition", rng.choice(lab.nodes))
        return True
    signum, kind, _ = OUTSIDE[fault]
    with contextlib.suppress(psutil.Error, IndexError):
        rng.choice(targets(job, kind)).send_signal(signum)
        return True
    return False


def soak(seed):
    rng = random.Random(seed)
    build, each = rng.choice(BUILDS), rng.random() < 0.5
    form = rng.choice(["alone", "local", "inside", "front", "srun inside", "srun front"])
    form = form if is_possible() else form.removeprefix("srun ")
    size = 1 if form == "alone" else 3
    menu = [name for name in CODES if name != "partition" or "srun" in form]
    faults = rng.choices(
        menu, [3 - 2 * (name in ("stop rank", "partition")) for name in menu], k=rng.choice([1, 2])
    )
    inside = {(rng.randrange(size), rng.randrange(10)): f for f in faults if f in ("raise", "exit")}
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(
            contextlib.closing(Sandbox(stack.enter_context(tempfile.TemporaryDirectory()), build))
        )
        lab = (
            stack.enter_context(Lab(rng.choice(["pgid", "linuxproc"]))) if "srun" in form else None
        )
        flags, source = (
            [*FLAGS, *["--each"] * each],
            PROGRAM.replace("sys.argv[1]", repr(repr(inside))),
        )
        if lab:
            job = lab.start(box, source, *flags, form=form.split()[1], srun=("-N3", "-W8"))
        else:
            job = box.start(source, *flags, n=size, form=form)
        landed = []
        for fault in faults:
            if fault not in ("raise", "exit"):
                time.sleep(rng.uniform(0, 2.5) * rng.random())
                landed += [fault] * inject(job, lab, fault, rng)
        story = f"seed {seed}: {build}, {form}, {each=}, {faults=}, {landed=}"
        try:
            return check(
                job, lab, form, landed + list(inside.values()) * box.has("fired"), each and size
            ), None
        except AssertionError as error:
            return "BROKEN", f"{story}\n{error}\n{job.err[-3000:]}"


def check(job, lab, form, faults, finishers):
    box = job.box
    if "partition" in faults:  # srun and Slurm itself wait for the node, whatever we do
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(TIMEOUTS["startup"] + 5)
        for node in lab.nodes:
            lab.do("heal", node)
    rankguard_killed = bool({"kill guard", "kill worker", "partition"} & set(faults))
    job.finish(
        linger=DEADLINE if rankguard_killed else 0, patience=DEADLINE + 60 * ("partition" in faults)
    )
    if lab:
        lab.assert_no_shared_memory()
    records = box.records()
    if job.code == 0:
        assert all(box.has(f"done{rank}") for rank in range(finishers or 1)), (
            "0 for unfinished work"
        )
        assert not box.has("fired"), "0 for a failed rank"
    if not records:
        assert rankguard_killed and job.code, "no record"
        return "killed before it began"
    (record,) = records
    allowed = {0}.union(*(CODES[fault] for fault in faults))
    if rankguard_killed:
        # The launcher has the last word on a rank that was killed, and may kill the rest too.
        allowed |= {124, 125, 137, 143}
        assert job.code or record["exit_code"] == 0, f"0, but the record says {record['exit_code']}"
        if not record["finished_at"]:
            assert "inside" in form and job.code, "the record was not finished"
            return "killed outright by its launcher"
    else:
        assert job.code == record["exit_code"], (
            f"{job.code}, but the record says {record['exit_code']}"
        )
    assert record["exit_code"] in allowed, f"{record['exit_code']} is not one of {allowed}"
    assert (record["status"] == "FINISHED") == (record["cause"] is None)
    return record["cause"]["kind"] if record["cause"] else "finished"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first of consecutive seeds")
    parser.add_argument(
        "--jobs", type=int, default=4, help="at once; they are each other's CPU load"
    )
    options = parser.parse_args()
    outcomes = Counter()
    with ProcessPoolExecutor(options.jobs) as pool:
        for outcome, problem in pool.map(soak, range(options.seed, options.seed + options.runs)):
            outcomes[outcome] += 1
            if problem or outcomes.total() % 50 == 0:
                print(problem or f"{outcomes.total()} runs", flush=True)
    print(dict(outcomes.most_common()))
    sys.exit(bool(outcomes["BROKEN"]))


if __name__ == "__main__":
    main()
