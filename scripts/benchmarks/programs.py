"""What the benchmark runs under each tool: `python programs.py NAME`. Each prints one JSON line."""

import json
import re
import sys
import time
from pathlib import Path

import work

RANKS = 4


def array(mebibytes):
    import numpy

    return numpy.ones(mebibytes << 17)


def memory():
    import rankguard

    with rankguard.connect() as world:
        data = array(1024)
        before, task = world.run(work.peak_memory, data[:1]), work.peak_memory()
        after = world.run(work.peak_memory, data)
    ranks = max(b - a for a, b in zip(before, after, strict=True))
    return {"rank": ranks / 2**30, "task": (work.peak_memory() - task) / 2**30}


def cpu(processes, counts=lambda folder: True):
    """In nanoseconds, over those of their threads that count."""
    threads = (thread for each in processes for thread in Path(f"/proc/{each.pid}/task").iterdir())
    return sum(int((one / "schedstat").read_text().split()[0]) for one in threads if counts(one))


def footprint():
    import psutil

    import rankguard

    def pss(processes):
        return sum(process.memory_full_info().pss for process in processes) / 2**20

    with rankguard.connect() as world:
        servers = [psutil.Process(pid) for pid in world.run(work.pid)]
        *_, guard = (each for each in servers[0].parents() if each.name() == "rankguard")
        others = {guard, *guard.children(recursive=True)} - {*servers, psutil.Process()}
        ours = [each for each in others if not re.search("mpiexec|hydra|prte", each.name())]
        time.sleep(1)
        before, everyone = pss(ours), [*ours, *servers, psutil.Process()]
        start = cpu(everyone)
        time.sleep(10)
        idle = (cpu(everyone) - start) / 10e9 / RANKS
        for _ in range(100):
            [world.submit(work.nothing) for _ in range(1000)][-1].result()
        return {"idle": idle * 100, "pss": before / RANKS, "pss after": pss(ours) / RANKS}


def hot_calls():
    import timeit

    import rankguard

    steps = iter(range(10**9))
    names = {"rankguard": rankguard, "steps": steps}
    calls = {
        "heartbeat": "rankguard.heartbeat()",
        "should_stop": "rankguard.should_stop(next(steps))",
    }
    return {
        name: min(timeit.repeat(call, globals=names, number=10**5)) * 10
        for name, call in calls.items()
    }


def compute():
    """Wall time for each second of processor time, which the machine's drift does not change."""
    start, used = time.perf_counter(), time.process_time()
    sum(number * number for number in range(20_000_000))
    return {"seconds": (time.perf_counter() - start) / (time.process_time() - used)}


def watching():
    """The seconds so far of all of rankguard's processes, and of its thread in each rank."""
    import psutil

    def blocks_signals(thread):
        return "SigBlk:\t0000000000000000" not in (thread / "status").read_text()

    above = [each for each in psutil.Process().parents() if each.name() == "rankguard"]
    everyone = [above[-1], *above[-1].children(recursive=True)] if above else []
    ranks = [each for each in everyone if each.name() == "python" and not each.children()]
    return (cpu(set(everyone) - set(ranks)) + cpu(ranks, blocks_signals)) / 1e9


def ddp_loop():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-6), torch.ones(256, 256)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()

    train(500)
    used, start = watching(), time.perf_counter()
    train(4000)
    seconds = time.perf_counter() - start
    return of_rank_0({"step": seconds / 4000, "share": (watching() - used) / seconds / 2})


def idle_in_a_group():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    time.sleep(20)
    used = watching()
    time.sleep(30)
    return of_rank_0({"share": (watching() - used) / 30 / RANKS})


def of_rank_0(result):
    import torch.distributed as dist

    dist.barrier()
    rank = dist.get_rank()
    dist.destroy_process_group()
    return None if rank else result


def print_much():
    for _ in range(2**30 // RANKS // 2**16):
        sys.stdout.buffer.write((b"x" * 127 + b"\n") * 512)


def served_victim():
    import rankguard

    rankguard.connect().run(work.wait_to_be_killed)


def mpi_victim():
    from mpi4py import MPI  # noqa: F401

    work.wait_to_be_killed()


def plain_victim():
    work.wait_to_be_killed()


if __name__ == "__main__":
    result = globals()[sys.argv[1]]()
    if result:
        print(json.dumps(result))
