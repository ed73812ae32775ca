"""Who is blamed in random programs with one bug each; and what --trace-mpi costs and finds."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager

from jobs import HERE, spread

sys.path.append(str(HERE.parent.parent / "tests"))

import random_programs
from harness import BUILDS, PROGRAMS, Sandbox, compiler, until

OUTCOMES = ("right", "wrong", "nobody")


@contextmanager
def sandbox(build):
    with tempfile.TemporaryDirectory() as folder, closing(Sandbox(folder, build)) as box:
        yield box


def try_program(seed, has_bug=True):
    program = random_programs.make(seed, has_bug)
    with sandbox("mpich" if program.language == "torch" else BUILDS[seed // 4 % 3]) as box:
        job = random_programs.run(box, program, "8" if program.language == "torch" else "4")
        if not has_bug:
            is_suspected = bool(job.code or job.said or job.record["slow_ranks"])
            print(f"seed {seed}: {job.said}\n" * is_suspected, end="", file=sys.stderr)
            return is_suspected
        if (outcome := random_programs.outcome(program, job.record)) in ("wrong", "nobody"):
            what = f"{program.language}, {program.bug} of rank {program.culprit}"
            print(f"seed {seed}: {what}: {outcome}: {job.said[1]}", file=sys.stderr, flush=True)
        return "PyTorch" if program.language == "torch" else "MPI", program.bug, outcome


def bugs(options):
    """A bug that makes no job hang is not counted, and another program takes its place."""
    seeds, results, others = itertools.count(options.seed), [], 0
    with ProcessPoolExecutor(options.jobs) as pool:
        while missing := options.runs - len(results):
            new = list(pool.map(try_program, itertools.islice(seeds, missing)))
            results += [result for result in new if result[2] in OUTCOMES]
            others += sum(result[2] not in OUTCOMES for result in new)
    yield "| Programs | The right rank or cycle | A wrong one | Nobody |\n|---|---|---|---|"
    for row in ("PyTorch", "MPI", *random_programs.BUGS, "all"):
        counts = Counter(outcome for *kinds, outcome in results if row in (*kinds, "all"))
        yield f"| {row} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |"
    yield f"\n{others} more programs finished or crashed in spite of their bug."


def healthy(options):
    seeds = range(options.seed, options.seed + options.runs // 3)
    with ProcessPoolExecutor(options.jobs) as pool:
        suspected = sum(pool.map(try_program, seeds, itertools.repeat(False)))
    yield f"Of {len(seeds)} programs with no bug, {suspected} had a suspect."


def built(box, name):
    argv = compiler(box.build), "-O2", PROGRAMS / f"{name}.c", "-o", box.dir / name
    subprocess.run(argv, check=True)
    return f"./{name}"


def by_turns(box, command, size, rounds, figure):
    """The figures without the flag, and with it."""
    figures = [], []
    for number in range(rounds):
        for is_traced in (number % 2, 1 - number % 2):
            flags = ["--each", *["--trace-mpi"] * is_traced]
            job = box.run(None, *flags, n=size, command=command).expect(0)
            assert bool(job.record.get("time_in_mpi")) == bool(is_traced), job.err
            figures[is_traced].append(figure(job.out))
    return figures


def costs(options):
    yield "| What | With `--trace-mpi` | Without | Added |\n|---|---|---|---|"
    for build in ("mpich", "openmpi"):
        with sandbox(build) as box:
            plain, traced = by_turns(box, [built(box, "calls")], 1, options.rounds, float)
        added = statistics.median(traced) - statistics.median(plain)
        figures = f"{spread(traced, 'ns')} | {spread(plain, 'ns')}"
        yield f"| A call, {build} | {figures} | {added:.0f} ns |"
    with sandbox("system") as box:
        script = HERE.parent / "compat-jobs/melt.lammps"
        (box.dir / "in").write_text(script.read_text().replace("0 4", "0 10"))
        command = ["lmp", "-in", "in", "-var", "steps", "2000", "-log", "none"]

        def loop_time(out):
            return float(out.rpartition("Loop time of ")[2].split()[0])

        plain, traced = by_turns(box, command, 2, options.rounds, loop_time)
    added = statistics.median(traced) / statistics.median(plain) - 1
    yield f"| LAMMPS on two ranks | {spread(traced, 's')} | {spread(plain, 's')} | {added:.1%} |"


def slow_rank(build, work, rank):
    """The seconds until it is named. With rank -1 none is slow, and that takes 40 s."""
    with sandbox(build) as box:
        command = [built(box, "paced"), work, str(rank)]
        job = box.start(None, "--each", "--trace-mpi", n=4, command=command)
        until(lambda: job.out)
        began = time.monotonic()
        while not job.record["slow_ranks"] and time.monotonic() < began + 40:
            time.sleep(0.5)
        seconds = time.monotonic() - began
        job.process.terminate()
        return seconds, [slow["rank"] for slow in job.finish().record["slow_ranks"]]


def slow_ranks(options):
    """Four ranks on two cores, and then six balanced jobs at once."""
    yield "| Rank 2 is 1.5 times slower | Named | After |\n|---|---|---|"
    for build, work in ("mpich", "compute"), ("openmpi", "compute"), ("mpich", "sleep"):
        seconds, named = slow_rank(build, work, 2)
        yield f"| {build}, whose steps {work} | {named} | {seconds:.0f} s |"
    with ProcessPoolExecutor(6) as pool:
        results = pool.map(slow_rank, BUILDS * 2, ["compute", "sleep"] * 3, [-1] * 6)
        yield f"\nOf 6 balanced jobs at once, {sum(bool(n) for _, n in results)} had a slow rank."


def main():
    parts = {"bugs": bugs, "healthy": healthy, "costs": costs, "slow": slow_ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--runs", type=int, default=300, help="with a bug; a third as many without")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--jobs", type=int, default=4, help="at once")
    parser.add_argument("--rounds", type=int, default=7, help="of each timing")
    options = parser.parse_args()
    for name, part in parts.items():
        if options.only in (None, name):
            print(*part(options), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
