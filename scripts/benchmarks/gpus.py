"""What it costs to watch the hardware, on the tests' fake driver. A real one may cost more."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from fake_gpus import Gpus, build

RANKGUARD = [Path(sys.executable).with_name("rankguard"), "--state-dir=off", "--nproc-per-node=8"]
SETTLE, WINDOW, ROUNDS = 65, 120, 40


def busy(process):
    """Seconds of processor time, to the nanosecond."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle(gpus):
    with contextlib.ExitStack() as stack:
        jobs = {}
        for mode in "on", "off":
            argv = [*RANKGUARD, f"--watch-hardware={mode}", "sleep", "999"]
            jobs[mode] = stack.enter_context(subprocess.Popen(argv, env=os.environ | gpus.env))
            stack.callback(jobs[mode].terminate)
        time.sleep(SETTLE)
        families = {mode: psutil.Process(job.pid).children(True) for mode, job in jobs.items()}
        before, calls = {mode: sum(map(busy, all)) for mode, all in families.items()}, gpus.calls()
        time.sleep(WINDOW)
        on, off = (100 * (sum(map(busy, families[m])) - before[m]) / WINDOW for m in jobs)
        (watcher,) = [one for one in families["on"] if "watcher" in " ".join(one.cmdline())]
        print(f"| An idle host with 8 GPUs | {on - off:.3f}% of a core more |")
        print(f"| Calls into NVML | {(len(gpus.calls()) - len(calls)) / WINDOW:.1f} a second |")
        print(f"| The process that calls NVML | {watcher.memory_full_info().pss >> 20} MiB |")


def start(what, variables):
    times = {"on": [], "off": []}
    for mode in ["on", "off"] * ROUNDS:
        began, argv = time.perf_counter(), [*RANKGUARD, f"--watch-hardware={mode}", "true"]
        subprocess.run(argv, env=os.environ | variables, check=True)
        times[mode].append(time.perf_counter() - began)
    on, off = map(statistics.median, times.values())
    print(f"| An empty job, {what} | {on / off:.2f} times as long ({1000 * on:.0f} ms) |")


with tempfile.TemporaryDirectory() as folder:
    build(folder)
    fake = Gpus(Path(folder, "gpus"), folder, count=8)
    start("on a host with no GPU", {})
    start("on a host with 8 GPUs", fake.env)
    idle(fake)
