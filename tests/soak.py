"""Seeded random jobs with faults at random moments, restarts and requeues, checked from outside.

A seed fixes the job, its faults and their moments; the machine's timing still varies.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path

import psutil

import soak_hosts
import soak_recovery
from harness import BUILDS, Sandbox, until
from lab import PMI, Lab, is_possible

TIMEOUTS = {"stop": 20, "checkpoint": 4, "startup": 15, "peer": 5, "stall": 6}
FLAGS = [word for name, limit in TIMEOUTS.items() for word in (f"--{name}-timeout", str(limit))]
FLAGS += ["--shutdown-grace", "3", "--term-grace", "1"]
DEADLINE = sum(TIMEOUTS.values()) + 10
PROGRAM = """
    from concurrent.futures import as_completed
    faults, attempt = FAULTS, os.environ["RANKGUARD_ATTEMPT"]
    def step(number):
        if (fault := faults.get((me(), number))) and attempt in FAULTY:
            mark(f"fired{attempt}"), mark("fired")
            raise ValueError("soak") if fault == "raise" else SystemExit(7)
        time.sleep(0.02), barrier(), mark("working")
    with rankguard.phase("work"):
        world = None if "RANK" in os.environ else rankguard.connect()
        pool, size = world and world.executor(), rankguard.size()
        for number in range(10):
            if rankguard.should_stop(number): break
            VERB if world else step(number)
    mark(f"done{me()}.{attempt}"), mark(f"done{me()}")
    """
# Each gives every rank one step: the barrier keeps a rank from taking a second.
VERBS = [
    "world.run(step, number)",
    "world.scatter(lambda _, n: step(n), [bytes(5 << 20)] * world.size, number)",
    "world.on(range(world.size)[::-1]).run(step, number)",
    "list(world.map(step, [number] * world.size))",
    "[call.result() for call in as_completed([pool.submit(step, number) for _ in range(size)])]",
]
REQUEUED = """
    is_first, step = "SLURM_RESTART_COUNT" not in os.environ, 0
    while (is_first or step < 5) and not rankguard.should_stop(step):
        time.sleep(0.02), barrier(), mark("working")
        step += 1
    log(f"{is_first} {step}")
    """
# What each fault does from outside, to which kind of process, and the codes that it may give.
OUTSIDE = {
    "kill rank": (signal.SIGKILL, "rank", {137}),
    "stop rank": (signal.SIGSTOP, "rank", {1, 123, 124}),
    "term": (signal.SIGTERM, "guard", {143}),
    "int": (signal.SIGINT, "guard", {130}),
    "hup": (signal.SIGHUP, "guard", {129}),
    "notice": (signal.SIGUSR1, "guard", {0}),
    "kill guard": (signal.SIGKILL, "guard", {122}),
    "kill worker": (signal.SIGKILL, "worker", {122}),
    "kill agent": (signal.SIGKILL, "agent", {122}),
}
CODES = {name: codes for name, (_, _, codes) in OUTSIDE.items()}
CODES |= {"raise": {1}, "exit": {1, 7}, "partition": {122, 123, 124}, "term between": {143}}
RAISED, AGAINST_US = {"raise", "exit"}, {"kill guard", "kill worker", "kill agent", "partition"}


def targets(job, kind):
    """A rankguard counts once it has taken charge of its signals. A thin parent is a guard too."""
    found = {"rank": [], "agent": [], "worker": [], "guard": []}
    for process in job.survivors():
        with contextlib.suppress(psutil.Error, OSError):
            if "rankguard-agent" in process.cmdline():
                found["agent"].append(process)
            elif "python" in process.exe() and "_RANKGUARD_JOB" in process.environ():
                found["rank"] += [process] if "RANK" in process.environ() else []
            elif is_ours(process) and "import parent" in " ".join(process.cmdline()):
                files = map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
                found["guard"] += [process] if "anon_inode:[signalfd]" in files else []
            elif os.getsid(process.pid) == process.pid and is_ours(process):
                guard = process.parent()
                is_guarded = is_ours(guard) and guard.cmdline() == process.cmdline()
                found["worker"] += [process] * is_guarded
                found["guard"] += [guard] * is_guarded
    return found[kind]


def is_ours(process):
    return (
        bool(process) and "python" in process.exe() and "rankguard" in " ".join(process.cmdline())
    )


def signal_between_attempts(job, rng):
    """To the rankguard in front, about when it is clearing a failed attempt away."""
    until(lambda: job.box.has("fired") or job.process.poll() is not None, patience=DEADLINE)
    time.sleep(rng.uniform(0, 0.6))
    for guard in sorted(targets(job, "guard"), key=psutil.Process.create_time)[:1]:
        with contextlib.suppress(psutil.Error):
            guard.terminate()
            job.signalled_at = time.time()
            return True
    return False


def is_over(job):
    """srun outlasts the job while a node is cut off."""
    return job.process.poll() is not None or any(r["finished_at"] for r in job.box.records())


def inject(job, lab, fault, rng):
    """Strike a random while after the start, the first step or the last. False if too late."""
    if fault == "term between":
        return signal_between_attempts(job, rng)
    after, most = rng.choice([("task.py", 2), ("working", 0.3), ("done0", 0.2)])
    until(lambda: job.box.has(after) or is_over(job), patience=DEADLINE)
    time.sleep(rng.uniform(0, most))
    choice = rng.randrange(1000)
    if fault == "partition":
        lab.do("partition", lab.nodes[choice % len(lab.nodes)])
        return True
    signum, kind, _ = OUTSIDE[fault]
    while not is_over(job) and time.monotonic() < job.started + DEADLINE:
        if found := targets(job, kind):
            with contextlib.suppress(psutil.Error):
                found[choice % len(found)].send_signal(signum)
                return True
        time.sleep(0.05)
    return False


def soak(seed):
    rng = random.Random(seed)
    build, each = rng.choice(BUILDS), rng.random() < 0.5
    form = rng.choice(["alone", "local", "inside", "front", "srun inside", "srun front"])
    form = form if is_possible() else form.removeprefix("srun ")
    if "srun" in form and rng.random() < 0.1:
        return soak_requeue(seed, rng, build, form)
    if seed % 10 == 3 and is_possible():
        return soak_hosts.soak(seed, rng)
    if seed % 5 == 4:
        return soak_recovery.soak(seed, rng, form)
    nodes, size = rng.choice([(3, 3), (2, 4)]) if "srun" in form else (1, 3 - 2 * (form == "alone"))
    restarts = int("inside" not in form and rng.random() < 0.5)
    possible = {
        "partition": nodes > 1,
        "kill worker": not form.endswith(("inside", "alone")),
        "term between": False,
    }
    faults = rng.choices([name for name in CODES if possible.get(name, True)], k=rng.choice([1, 2]))
    if restarts and rng.random() < 0.3:
        faults = [rng.choice(sorted(RAISED)), "term between"]
    raised = {(rng.randrange(size), rng.randrange(10)): f for f in faults if f in RAISED}
    flags = [*FLAGS, "--max-restarts", str(restarts), *["--each"] * each]
    source = PROGRAM.replace("FAULTS", repr(raised)).replace("FAULTY", rng.choice(["'1'", "'12'"]))
    source = source.replace("VERB", rng.choice(VERBS))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        box, lab = stack.enter_context(contextlib.closing(Sandbox(folder, build))), None
        if "srun" in form:
            lab = stack.enter_context(Lab(rng.choice(["pgid", "linuxproc"]), nodes))
            srun = (f"-N{nodes}", f"--ntasks-per-node={size // nodes}", "-W8")
            job = lab.start(box, source, *flags, form=form.split()[1], srun=srun)
        else:
            job = box.start(source, *flags, n=size, form=form)
        landed = []
        try:
            landed += [f for f in faults if f not in RAISED and inject(job, lab, f, rng)]
            await_end(job, lab, landed)
            landed += list(raised.values()) * box.has("fired")
            return judge(job, form, landed, finishers=size if each else 1), None
        except AssertionError as error:
            story = f"seed {seed}: {build}, {form}, {each=}, {restarts=}, {faults=}, {landed=}"
            return "BROKEN", "\n".join(
                [story, str(error).partition("\n")[0], job.err[-3000:], *remains(job)]
            )


def soak_requeue(seed, rng, build, form):
    """A batch job leaves at one step or loses its batch host. Its second run goes to the end."""
    words = ["rankguard --each --requeue 1", f"srun {PMI[build]}"][:: 1 if "front" in form else -1]
    loses_host = "front" in form and seed % 2
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Sandbox(folder, build)) as box,
        Lab(rng.choice(["pgid", "linuxproc"]), 2, "SlurmdTimeout=15") as lab,
    ):
        line = f"exec {' '.join(words)} python {box.write(REQUEUED)}"
        job, number = lab.submit(
            box, line, "-N2", "--no-kill", "--ntasks-per-node=2", "--open-mode=append"
        )
        try:
            until(lambda: box.has("working"), patience=DEADLINE)
            time.sleep(rng.uniform(0, 0.5))
            if loses_host:
                lab.do("crash", "node1")
            else:
                rng.choice(targets(job, "guard")).send_signal(signal.SIGUSR1)
            assert lab.await_end(number) == "PENDING", "it was not requeued"
            if loses_host:
                for stale in lab.dir.glob("spool/node1/*pmix*"):  # the next step has the same id
                    shutil.rmtree(stale) if stale.is_dir() else stale.unlink()
                lab.do("heal", "node1"), lab.clear_shared_memory()
            time.sleep(2)  # a node refuses a job in the second in which it revoked its credential
            lab.do("run", "scontrol", "update", f"JobId={number}", "StartTime=now")
            until(lambda: lab.field(number, "JobState") == "COMPLETED", "the second run", DEADLINE)
            job.finish(linger=15), lab.assert_no_shared_memory()
            first = "FAILED" if loses_host else "KILLED"
            assert [record["status"] for record in box.records()] == [first, "FINISHED"]
            logs = [box.read(f"log{rank}").splitlines() for rank in range(4)]
            assert all(lines[-1:] == ["False 5"] for lines in logs), (
                f"a rank did not finish: {logs}"
            )
            # A rank that outlives the lost host may be told to stop, but the dead ones cannot be.
            must_agree = logs[:2] if loses_host else logs
            assert all(lines == logs[0] for lines in must_agree), f"they stopped apart: {logs}"
            return "requeued" + " without its batch host" * loses_host, None
        except AssertionError as error:
            story = f"seed {seed}: {build}, {form}, requeue: {error}"
            story += f" ({lab.field(number, 'JobState')}, {lab.field(number, 'Reason')})"
            return "BROKEN", "\n".join([story, (box.dir / "output").read_text(), *remains(job)])


def remains(job):
    for record in job.box.records():
        yield str({name: record[name] for name in ("status", "exit_code", "cause", "seconds")})
    for process in job.survivors():
        with contextlib.suppress(psutil.Error):
            yield f"{process}, child of {process.ppid()}: {' '.join(process.cmdline())[:200]}"


def has_ended_or_queues(job):
    """Outside an allocation, a restart's srun waits in Slurm's queue for a node that is down."""
    queues = "queued and waiting" in job.err.partition("starting the ranks again")[2]
    kinds = ("agent", "rank") if queues else ("worker", "agent", "rank")
    return not any(targets(job, kind) for kind in kinds)


def await_end(job, lab, faults):
    """It ends, and it leaves nothing."""
    if "partition" in faults:  # srun and Slurm itself wait for the node, whatever we do
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(TIMEOUTS["startup"] + 5)
        # Still cut off, so that each side has cleaned up by itself, before Slurm's KILL can come.
        until(lambda: has_ended_or_queues(job), "both sides to end", DEADLINE)
        for node in lab.nodes:
            lab.do("heal", node)
    job.finish(linger=DEADLINE if AGAINST_US & set(faults) else 0, patience=DEADLINE)
    if lab:
        lab.assert_no_shared_memory()


def judge(job, form, faults, finishers):
    """It tells the truth."""
    box, code, was_hit = job.box, job.code, bool(AGAINST_US & set(faults))
    if not box.records():
        assert was_hit and code, "no record"
        return "killed before it began"
    (record,) = box.records()
    last = len(record["attempts"])
    if code == 0:
        finished = (box.has(f"done{rank}.{last}") for rank in range(finishers))
        assert all(finished), "0 for unfinished work"
        assert not box.has(f"fired{last}"), "0 for a failed rank"
    if "term between" in faults:
        began = datetime.fromisoformat(record["attempts"][-1]["started_at"]).timestamp()
        assert began < job.signalled_at + 1, "it restarted after a signal"
    recorded, allowed = record["exit_code"], {0}.union(*(CODES[fault] for fault in faults))
    if "int" in faults and "Fatal Python error: init_" in job.err:
        allowed.add(1)  # Python's own status, when INT reaches it while it starts
    if was_hit:
        # The launcher has the last word on a rank that was killed, and may kill the rest too.
        allowed |= {124, 125, 137, 143}
        assert code or recorded == 0, f"0, but the record says {recorded}"
        if not record["finished_at"]:
            assert "inside" in form or len(faults) == 2, "the record was not finished"
            return "killed outright"
    else:
        assert code == recorded, f"{code}, but the record says {recorded}"
    assert recorded in allowed, f"{recorded} is not one of {allowed}"
    assert (record["status"] == "FINISHED") == (record["cause"] is None)
    ending = record["cause"]["kind"] if record["cause"] else "finished"
    return f"{ending} after a restart" if last > 1 else ending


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
