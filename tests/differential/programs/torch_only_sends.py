# builds: mpich
# forms: torchrun
# flags: --stall-timeout 4 --stall-start-timeout 80
"""A pipeline, which after one collective only sends and receives."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
value = torch.zeros(1)
for _ in range(40):
    dist.recv(value, 0) if dist.get_rank() else dist.send(value.add_(1), 1)
    time.sleep(0.2)
os.write(1, f"{value}\n".encode())
dist.destroy_process_group()
os._exit(0)  # on a busy machine, unloading PyTorch takes longer than the stall timeout
