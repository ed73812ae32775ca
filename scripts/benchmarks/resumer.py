"""A DDP job that saves, and resumes from what it saved. It knows nothing of its launcher."""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--pause", type=float, default=0.05, help="seconds in a step, as if on a GPU")
parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
options = parser.parse_args()

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1, bias=False))
optimizer, start = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), 0
if os.path.exists("checkpoint"):
    start, weights, momentum = torch.load("checkpoint")
    model.load_state_dict(weights)
    optimizer.load_state_dict(momentum)

for step in range(start + 1, options.steps + 1):
    batch = torch.randn(8, 32, generator=torch.Generator().manual_seed(step * 1000 + rank))
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    with open(f"steps.{rank}", "a") as log:
        print(step, os.getpid(), time.time(), file=log)
    if rank == 0 and step % options.save_every == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "checkpoint.new")
        os.replace("checkpoint.new", "checkpoint")
    time.sleep(options.pause)

if rank == 0:
    print("weights", hashlib.sha256(model.module.weight.detach().numpy().tobytes()).hexdigest())
dist.destroy_process_group()
