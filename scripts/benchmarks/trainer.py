"""A PyTorch job that knows nothing of its launcher, with a fault of choice. See --help."""

import argparse
import ctypes
import datetime
import os
import random
import signal
import threading
import time

import torch
import torch.distributed as dist

KINDS = ("sleep", "gil", "stop", "loader", "mismatch", "subgroup", "init")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fault", choices=[*KINDS, "slow", "all"])
parser.add_argument("--rank", type=int, default=1, help="the one with the fault")
parser.add_argument("--step", type=int, default=5, help="at which it strikes")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--pause", type=float, default=0.02, help="seconds of work in a step")
parser.add_argument("--timeout", type=float, default=1800, help="of the process groups")
parser.add_argument("--uneven", type=int, metavar="SEED", help="with evaluations and checkpoints")
parser.add_argument("--ddp", action="store_true", help="wrap the model, which is slower to load")
options = parser.parse_args()
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def strikes(step, *kinds):
    return options.fault in kinds and (RANK, step) == (options.rank, options.step)


def stuck():
    if options.fault == "gil":
        ctypes.PyDLL(None).sleep(10_000)
    elif options.fault == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(10_000)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return options.steps

    def __getitem__(self, step):
        if strikes(step, "loader"):
            stuck()
        return torch.full((8,), float(step))


def chatter():
    while True:
        print("still alive", flush=True)
        time.sleep(0.2)


def work(step, rng):
    pause = options.pause * (1.5 if options.fault == "slow" and options.rank == RANK else 1)
    if options.uneven is not None:
        pause *= rng.uniform(0.2, 4)
        pause += 0.8 * (step % 40 == 20) + 1.0 * (RANK == 0 and step % 30 == 29)
    time.sleep(pause)


def main():
    torch.set_num_threads(1)
    if strikes(options.step, "init"):
        stuck()
    timeout = datetime.timedelta(seconds=options.timeout)
    dist.init_process_group("gloo", timeout=timeout)
    threading.Thread(target=chatter, daemon=True).start()
    pair = None
    if options.fault == "subgroup":
        pairs = [list(range(SIZE))[first : first + 2] for first in range(0, SIZE - 1, 2)]
        pairs[-1] += [SIZE - 1] * (SIZE % 2)
        pair, _ = dist.new_subgroups_by_enumeration(pairs, timeout=timeout)
    model = torch.nn.Linear(8, 8)
    model = torch.nn.parallel.DistributedDataParallel(model) if options.ddp else model
    rng = random.Random(f"{options.uneven} {RANK}")
    workers = int(options.fault == "loader")
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=workers)):
        work(step, rng)
        if strikes(step, "sleep", "gil", "stop", "subgroup"):
            stuck()
        if options.fault == "all" and step == options.step:
            stuck()
        if strikes(step, "mismatch"):
            dist.barrier()
        loss = model(batch).sum()
        loss.backward()
        if pair:
            dist.all_reduce(loss.detach(), group=pair)
        if not options.ddp:
            dist.all_reduce(model.weight.grad)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
