"""The served world's verbs on four ranks, beside mpi4py.futures, ipyparallel and executorlib."""

import argparse
import heapq
import json
import random
import statistics
import time
from collections import defaultdict

import work

from jobs import HERE, Job, spread

RANKS, ME = 4, ("python", __file__, "--as")
POOL = "python", "-m", "mpi4py.futures"
TOOLS = {
    "rankguard": ("rankguard", "-n", str(RANKS), "--serve", *ME, "ours"),
    "mpi4py.futures": ("mpiexec", "-n", str(RANKS + 1), *POOL, *ME[1:], "futures"),
    "ipyparallel": (*ME, "ipyparallel"),
    "executorlib": (*ME, "executorlib"),
    "bare MPI": ("mpiexec", "-n", str(RANKS), *ME, "bare"),
}
# The unit and its scale, and the most that ours may be of the best peer's.
ROWS = {
    "One call on all ranks": ("ms", 1e3, 0.2),
    "The same after 1 s idle": ("ms", 1e3, 0.4),
    "Queued batches, for each": ("us", 1e6, 0.1),
    "64 MiB to all, each reading it": ("ms", 1e3, 0.6),
    "map of tiny items, for each": ("us", 1e6, 0.25),
    "The same in chunks of 100": ("us", 1e6, 0.25),
    "map of 200 uneven sleeps, to a greedy schedule's": ("x", 1, None),
    "scatter of 100 MiB to each: a rank's peak": ("MiB", 2**-20, None),
}
CALL, IDLE, QUEUED, ARRAY, TINY, CHUNKS, SLEEPS, SCATTER = ROWS


def timed(call):
    return work.median_time(call, 1)


def measure(submit, map_, share=1):
    """`submit` starts a call on all ranks, and returns what waits. Slow tools do a share of it."""
    import numpy

    def queue(count):
        for wait in [submit(work.nothing) for _ in range(count)]:
            wait()

    def each(count, chunk):
        return timed(lambda: list(map_(work.same, range(count), chunk))) / count

    rng, free, data = random.Random(0), [0.0] * RANKS, numpy.ones(64 << 17)
    sleeps = [rng.expovariate(1 / 0.05) for _ in range(200)]
    for seconds in sleeps:
        heapq.heapreplace(free, free[0] + seconds)
    queue(50)
    batches, items = int(10_000 * share), int(100_000 * share)
    return {
        CALL: work.median_time(lambda: queue(1), batches // 10),
        IDLE: work.median_time(lambda: queue(1), 5, 1.0),
        QUEUED: timed(lambda: queue(batches)) / batches,
        ARRAY: work.median_time(lambda: submit(work.total, data)(), 5),
        TINY: each(items, 1),
        CHUNKS: each(100_000, 100),
        SLEEPS: timed(lambda: list(map_(time.sleep, sleeps, 1))) / max(free),
    }


def ours():
    import numpy

    import rankguard

    with rankguard.connect() as world:
        shares = [numpy.ones(100 << 17) for _ in range(RANKS)]
        peak = max(world.scatter(work.memory_with, shares))
        return {SCATTER: peak} | measure(
            lambda *call: world.submit(*call).result,
            lambda function, items, chunk: world.map(function, items, chunksize=chunk),
        )


def on_a_pool(pool, map_, share):
    """One task for each of four workers. Unlike a batch, they need not land on different ranks."""

    def submit(*call):
        tasks = [pool.submit(*call) for _ in range(RANKS)]
        return lambda: [task.result() for task in tasks]

    with pool:
        return measure(submit, map_, share)


def futures():
    from mpi4py.futures import MPIPoolExecutor

    pool = MPIPoolExecutor()
    return on_a_pool(pool, lambda f, items, chunk: pool.map(f, items, chunksize=chunk), 1)


def executorlib():
    from executorlib import SingleNodeExecutor

    def map_(function, items, chunk):  # its own takes no notice of a chunk size
        chunks = (items[at : at + chunk] for at in range(0, len(items), chunk))
        return pool.map(lambda some: list(map(function, some)), chunks)

    pool = SingleNodeExecutor(max_workers=RANKS, block_allocation=True)
    return on_a_pool(pool, map_, 0.1)


def ipyparallel():
    from ipyparallel import Cluster

    with Cluster(engines="mpi", n=RANKS, log_level=40, profile_dir=".") as client:
        everyone, balanced = client[:], client.load_balanced_view()
        return measure(
            lambda *call: everyone.apply_async(*call).get,
            lambda function, items, chunk: balanced.map_sync(function, items, chunksize=chunk),
            0.02,
        )


def bare():
    import numpy
    from mpi4py import MPI
    from mpi4py.util import pkl5

    comm = pkl5.Intracomm(MPI.COMM_WORLD)
    data = numpy.ones(64 << 17) if comm.rank == 0 else None
    seconds = work.median_time(lambda: comm.gather(work.total(comm.bcast(data))), 5)
    return {ARRAY: seconds} if comm.rank == 0 else None


def table(samples, tools):
    yield (
        f"| What | {' | '.join(tools)} | To the best peer | Target |\n"
        + "|---" * (len(tools) + 3)
        + "|"
    )
    for what, (unit, scale, target) in ROWS.items():
        values = [samples[tool, what] for tool in tools]
        cells = [spread(each, unit, scale) if each else "" for each in values]
        mine, *peers = map(statistics.median, filter(None, values))
        ratio = mine / min(peers) if peers and target else None
        verdict = (
            f"{ratio:.2g} | {target}, {'met' if ratio <= target else '**missed**'}"
            if ratio
            else "|"
        )
        yield f"| {what} | {' | '.join(cells)} | {verdict} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", choices=list(TOOLS)[1:])
    parser.add_argument("--as", dest="program", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.program:
        if results := globals()[options.program]():
            print(json.dumps(results))
        return
    tools, samples = ["rankguard", *(options.peer or list(TOOLS)[1:])], defaultdict(list)
    for tool in tools * options.rounds:
        job = Job("env", f"PYTHONPATH={HERE}", *TOOLS[tool]).succeed()
        for what, value in json.loads(job.out.splitlines()[-1]).items():
            samples[tool, what].append(value)
    print(*table(samples, tools), sep="\n")


if __name__ == "__main__":
    main()
