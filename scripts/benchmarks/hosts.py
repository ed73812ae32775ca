"""One command on each host, in network namespaces: how soon a job starts, and how faults end it."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter

from jobs import HERE, spread

sys.path.append(str(HERE.parent.parent / "tests"))

from each_host import FAULTS, Hosts
from harness import Sandbox
from lab import SCRIPT, Lab

BACKENDS = {
    "static": "--master-addr node1 --node-rank {number}",
    "c10d": "--rdzv-backend c10d --rdzv-endpoint node1:29400",
}


def in_a_sandbox(work, *arguments):
    box = Sandbox(tempfile.mkdtemp())
    try:
        return work(box, *arguments)
    finally:
        box.close()
        shutil.rmtree(box.dir)


def empty_job(box, lab, program, flags):
    (box.dir / "empty.py").touch()
    line, began = f"{program} --nnodes 2 --nproc-per-node 2 {flags} empty.py", time.perf_counter()
    for number in range(2):
        words = line.format(number=number).split()
        box.spawn([SCRIPT, "on", lab.dir, f"node{number + 1}", *words], {"RANKGUARD_KEY": "k"})
    if any(job.process.wait() for job in box.jobs):
        raise SystemExit(f"{line} failed:\n{box.jobs[0].err}{box.jobs[1].err}")
    return time.perf_counter() - began


def starts(lab, rounds):
    yield "| An empty job on two hosts | rankguard-torchrun | torchrun | Ratio |\n|---|---|---|---|"
    for backend, flags in BACKENDS.items():
        programs = ["rankguard-torchrun", "torchrun"] * rounds
        times = [in_a_sandbox(empty_job, lab, program, flags) for program in programs]
        ours, theirs = times[::2], times[1::2]
        ratio = statistics.median(ours) / statistics.median(theirs)
        yield f"| {backend} | {spread(ours, 's')} | {spread(theirs, 's')} | {ratio:.3f} |"


def faults(lab, runs):
    """A run that leaves anything, or whose record is wrong, ends this with an error."""

    def run(box, fault):
        return " ".join(map(str, Hosts(box, lab, "--nnodes 3 --node-rank {number}").suffer(fault)))

    yield "| Fault | The three hosts' codes |\n|---|---|"
    for fault in FAULTS:
        counts = Counter(in_a_sandbox(run, fault) for _ in range(runs))
        yield f"| {fault} | {', '.join(f'{codes} in {n} runs' for codes, n in counts.items())} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["starts", "faults"])
    parser.add_argument("--rounds", type=int, default=7, help="of each start")
    parser.add_argument("--runs", type=int, default=20, help="of each fault")
    options = parser.parse_args()
    with Lab() as lab:
        parts = {"starts": starts(lab, options.rounds), "faults": faults(lab, options.runs)}
        for name, lines in parts.items():
            if options.only in (None, name):
                print(*lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
