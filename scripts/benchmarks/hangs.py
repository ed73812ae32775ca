"""Injects hangs into an unchanged PyTorch job and counts who is blamed; and what watching costs."""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from jobs import HERE, Job, ours, spread, torchrun

TRAINER, PROGRAMS = str(HERE / "trainer.py"), str(HERE / "programs.py")
KINDS = ("sleep", "gil", "stop", "loader", "mismatch", "subgroup", "init")
TIMEOUT = ("--timeout", "15")  # PyTorch's own, without which torchrun would wait half an hour
STALL = ("--stall-timeout", "10", "--stall-start-timeout", "5m")


def named_by_us(seed, size, fault):
    """It is ended by --stall-timeout and by PyTorch's timeout, by turns."""
    by_timeout = seed % 2 or "init" in fault
    job = Job(*ours(size), *fault, *TIMEOUT) if by_timeout else Job(*ours(size, *STALL), *fault)
    cause = job.finish().record["cause"] or {}
    return cause.get("rank"), cause.get("message")


def named_by_torchrun(seed, size, fault):
    report = Job(*torchrun(size), *fault, *TIMEOUT).finish().err
    root = re.search(r"Root Cause.*?\n +rank +: (\d+)", report, re.S)
    return root and int(root[1]), None


def hangs(seeds, name):
    def run(seed):
        rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
        size = rng.randint(4, 8)
        rank, step = rng.randrange(size), rng.randint(1, 19)
        fault = TRAINER, "--fault", kind, "--rank", str(rank), "--step", str(step)
        named, words = name(seed, size, fault)
        if words and named != rank:
            print(f"seed {seed}: {kind} of rank {rank} in {size}: {words}", flush=True)
        return kind, "nobody" if named is None else "right" if named == rank else "wrong"

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, seeds))
    yield f"| Hang, {name.__name__.replace('_', ' ')} | Right | Wrong | Nobody |\n|---|---|---|---|"
    for row in (*KINDS, "all"):
        counts = Counter(outcome for kind, outcome in results if row in (kind, "all"))
        yield f"| {row} | {counts['right']} | {counts['wrong']} | {counts['nobody']} |"


def one_healthy(seed):
    job = Job(
        *ours(2 + seed % 3, *STALL), TRAINER, "--uneven", str(seed), "--steps", "200"
    ).finish()
    has_suspect = bool(job.record["slow_ranks"] or "rankguard:" in job.err)
    if job.code or has_suspect:
        print(f"seed {seed}: {job.record['slow_ranks']} {job.err}", flush=True)
    return bool(job.code), has_suspect


def healthy(seeds):
    with ThreadPoolExecutor(8) as pool:
        ended, suspected = map(sum, zip(*pool.map(one_healthy, seeds), strict=True))
    yield f"Of {len(seeds)} healthy jobs, {ended} were ended and {suspected} had a suspect."


def row(what, mine, theirs, unit, scale=1):
    ratio = statistics.median(mine) / statistics.median(theirs)
    return f"| {what} | {spread(mine, unit, scale)} | {spread(theirs, unit, scale)} | {ratio:.3f} |"


def time_to_name_a_slow_rank(rank):
    """From its first collective."""
    fault = "--fault", "slow", "--rank", str(rank), "--steps", "100000", "--pause", "0.05"
    job, began = Job(*ours(4), TRAINER, *fault), None
    while not (view := job.live() or {}).get("slow_ranks"):
        began = began or (view.get("progress") == "collectives" and time.perf_counter())
        time.sleep(0.5)
    seconds = time.perf_counter() - began
    job.process.terminate()
    if [slow["rank"] for slow in job.finish().record["slow_ranks"]] != [rank]:
        raise SystemExit(f"rank {rank} was slow, and not {job.record['slow_ranks']}")
    return seconds


def costs(rounds):
    steps, outputs = defaultdict(list), defaultdict(list)
    printers = (
        ours(4, "--label", "--log-dir", "logs"),
        torchrun(4, "--tee", "3", "--log-dir", "logs"),
    )
    for number in range(rounds):
        for side in (number % 2, 1 - number % 2):
            job = Job(*(ours(2), torchrun(2))[side], PROGRAMS, "ddp_loop").succeed()
            steps[side].append(json.loads(job.out))
    for side in (0, 1) * 3:
        job = Job(*printers[side], PROGRAMS, "print_much", stdout=subprocess.DEVNULL)
        outputs[side].append(job.succeed().seconds)
    idle = json.loads(Job(*ours(4), PROGRAMS, "idle_in_a_group").succeed().out)["share"]
    yield "| What | rankguard | torchrun | Ratio |\n|---|---|---|---|"
    yield row("A small DDP step", *([r["step"] for r in steps[n]] for n in range(2)), "ms", 1000)
    shares = spread([result["share"] for result in steps[0]], "% of a core", 100)
    yield f"| Watching meanwhile, for each rank | {shares} | | |"
    yield f"| The same when the ranks are idle | {idle * 100:.3g} % of a core | | |"
    yield row("1 GiB of output, labelled and kept", outputs[0], outputs[1], "s")
    naming = [time_to_name_a_slow_rank(rank) for rank in range(4)]
    yield f"| To name a rank that is 1.5 times slower | {spread(naming, 's')} | | |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["hangs", "torchrun", "healthy", "costs"])
    parser.add_argument("--runs", type=int, default=100, help="of hangs, and of healthy jobs")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--rounds", type=int, default=9, help="of the DDP loop")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.runs)
    parts = {"hangs": hangs(seeds, named_by_us), "torchrun": hangs(seeds, named_by_torchrun)}
    parts |= {"healthy": healthy(seeds), "costs": costs(options.rounds)}
    for name, lines in parts.items():
        if options.only in (None, name):
            print(*lines, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
