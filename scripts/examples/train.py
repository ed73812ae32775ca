"""Data-parallel training with PyTorch: a small network learns a noisy function.

    rankguard -n 4 --each python train.py --steps 200
    torchrun --nproc-per-node 4 train.py --steps 200      # the same loss

On a stop notice all ranks leave at the same step, and the next run goes on from the checkpoint.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rankguard


def batch(step, rank):
    random = torch.Generator().manual_seed(step * 100_003 + rank)
    inputs = torch.randn(64, 8, generator=random)
    noise = 0.1 * torch.randn(64, 1, generator=random)
    return inputs, inputs.sin().sum(1, keepdim=True) + noise


def save(path, state):
    torch.save(state, f"{path}.new")
    os.replace(f"{path}.new", path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", default="checkpoint.pt")
    parser.add_argument("--hang", type=int, metavar="RANK", help="see how a stall is reported")
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    network = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    step = 0
    if os.path.exists(options.checkpoint):
        step, weights, moments = torch.load(options.checkpoint)
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = DistributedDataParallel(network)

    loss = torch.tensor(float("nan"))
    with rankguard.phase("train"):
        while step < options.steps and not rankguard.should_stop(step):
            if rank == options.hang and step == 20:
                os.read(os.pipe()[0], 1)  # as a data loader might
            inputs, targets = batch(step, rank)
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
    with rankguard.phase("save"):
        if rank == 0:
            save(options.checkpoint, (step, network.state_dict(), optimizer.state_dict()))
    os.write(1, f"rank {rank} stopped at step {step} with loss {loss.item():.5f}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
