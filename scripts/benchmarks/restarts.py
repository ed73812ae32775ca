"""How soon a DDP job trains again after a fault, and how much of its time it trains."""

import argparse
import contextlib
import os
import random
import shlex
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from jobs import HERE, Job, ours, spread, torchrun

RESUMER, MANY = str(HERE / "resumer.py"), ("--max-restarts", "100")
LAUNCHERS = {
    "rankguard --warm": ours(2, *MANY, "--warm"),
    "rankguard": ours(2, *MANY),
    # Its restarts fail without this.
    "torchrun": ("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *torchrun(2, *MANY)),
}
PEER_TIMEOUT, TERM_GRACE = 10, 2


def steps(job, rank):
    """Each step's number, process and time."""
    path = job.folder / f"steps.{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(step), int(pid), float(at)) for step, pid, at in map(str.split, lines)]


def next_process(job, rank, known=0):
    """Waits for the first step of a process other than the one that made the last known step."""
    while job.process.poll() is None:
        done = steps(job, rank)
        if new := [each for each in done[known:] if not known or each[1] != done[known - 1][1]]:
            return new[0]
        time.sleep(0.2)
    raise SystemExit(f"{job.process.args} ended with {job.finish().code}")


def kill(job, rank):
    """Returns the seconds to that rank's first new step."""
    done, at = steps(job, rank), time.time()
    os.kill(done[-1][1], signal.SIGKILL)
    return next_process(job, rank, len(done))[2] - at


def start(launcher):
    job = Job(*launcher, RESUMER, stderr=subprocess.DEVNULL)
    next_process(job, 1)
    return job


def end(job):
    job.process.terminate()
    job.finish()


def await_standbys(job):
    """Until both have loaded. They have idle priority, so on a busy machine that takes long."""

    def waits(process):
        with contextlib.suppress(OSError, psutil.Error):
            folder = Path(f"/proc/{process.pid}")
            is_traced = "TracerPid:\t0\n" not in (folder / "status").read_text()
            return is_traced and process.status() == psutil.STATUS_SLEEPING and process.cpu_times()
        return None

    def look():
        return list(filter(None, map(waits, psutil.Process(job.process.pid).children(True))))

    before, deadline = None, time.monotonic() + 300
    while (now := look()) != before or len(now) < 2:
        if time.monotonic() > deadline:
            raise SystemExit("the standbys did not load")
        before = now
        time.sleep(2)


def kills(count):
    times = {}
    for name, launcher in LAUNCHERS.items():
        job, times[name] = start(launcher), []
        for number in range(count):
            await_standbys(job) if "--warm" in launcher else time.sleep(1)
            times[name].append(kill(job, number % 2))
        end(job)
    yield "| Launcher | A killed rank to the first new step | Ratio |\n|---|---|---|"
    for name, values in times.items():
        ratio = statistics.median(values) / statistics.median(times["torchrun"])
        yield f"| {name} | {spread(values, 's')} | {ratio:.3f} |"


def furthest_step(launcher, seconds, first_kill):
    job, rng = start(launcher), random.Random(0)
    began = steps(job, 1)[0][2]
    for at in range(first_kill, seconds, 20):
        time.sleep(max(began + at + rng.random() - time.time(), 0))
        kill(job, rng.randrange(2))
    time.sleep(max(began + seconds - time.time(), 0))
    furthest = max(step for step, _, at in steps(job, 1) if at <= began + seconds)
    end(job)
    return furthest


def shares(seconds):
    """Two at a time, so that one's restarts fall between the other's."""
    warm, cold, theirs = LAUNCHERS.values()
    with ThreadPoolExecutor(2) as pool:
        launchers, first_kills = (ours(2), warm, cold, theirs), (seconds, 10, 2, 12)
        whole, *counts = pool.map(furthest_step, launchers, [seconds] * 4, first_kills)
    yield f"| Launcher | Share of an undisturbed run's {whole} steps |\n|---|---|"
    for name, count in zip(LAUNCHERS, counts, strict=True):
        yield f"| {name} | {count / whole:.1%} |"


def lost_node():
    sys.path.append(str(HERE.parent.parent / "tests"))
    from lab import SCRIPT, Lab

    flags = f"--each --max-restarts 1 --peer-timeout {PEER_TIMEOUT} --term-grace {TERM_GRACE}"
    line = shlex.split(f"salloc -N3 --no-kill rankguard {flags} srun -N2 -n2 python")
    with Lab() as lab:
        began = time.time()
        job = Job(
            SCRIPT, "run", lab.dir, *line, RESUMER, "--steps", "150", stderr=subprocess.DEVNULL
        )
        cold = next_process(job, 1)[2] - began
        known, at = len(steps(job, 1)), time.time()
        lab.do("partition", "node2")
        seconds = next_process(job, 1, known)[2] - at
        lab.do("heal", "node2")
        job.succeed()
    yield (
        f"From a node's loss to the first step on a spare: {seconds:.1f} s, with a peer timeout of "
        f"{PEER_TIMEOUT} s and a TERM grace of {TERM_GRACE} s. A cold start took {cold:.1f} s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["kills", "shares", "node"])
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--seconds", type=int, default=300, help="of each run with kills")
    options = parser.parse_args()
    parts = {"kills": kills(options.kills), "shares": shares(options.seconds), "node": lost_node()}
    for name, lines in parts.items():
        if options.only in (None, name):
            print(*lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
