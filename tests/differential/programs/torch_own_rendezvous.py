# builds: mpich
# forms: local
"""An MPI job that picks its own port for torch, as many do."""

import os
import socket

import torch.distributed as dist
from mpi4py import MPI

world = MPI.COMM_WORLD
for method in ("env://", "tcp://127.0.0.1:{}"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    port = world.bcast(port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", method.format(port), rank=world.rank, world_size=world.size)
    dist.barrier()
    print(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
