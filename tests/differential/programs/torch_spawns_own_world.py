# builds: mpich
# forms: local
# ranks: 1
"""One task that starts its own two trainers, with the usual defaults."""

import os
import socket

import torch.distributed as dist
import torch.multiprocessing as multiprocessing


def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    if rank == 0:
        print(dist.get_world_size(), flush=True)
    dist.destroy_process_group()


with socket.create_server(("127.0.0.1", 0)) as probe:
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(probe.getsockname()[1]))
multiprocessing.start_processes(train, nprocs=2, start_method="fork")
