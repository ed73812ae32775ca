# builds: mpich
# forms: torchrun
# shell: "$@"; rm -f store?  # when ranks leave a FileStore together, each may leave it to the other
# flags: --stall-timeout 5 --stall-start-timeout 80
"""Groups are made and destroyed while they are watched, and nothing is ever printed meanwhile."""

import os
import threading
import time

import torch
import torch.distributed as dist

rank, total = int(os.environ["RANK"]), torch.ones(1)
for number in range(8):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store{number}", rank=rank, world_size=2)
    for _ in range(10):
        group = dist.new_group()
        dist.all_reduce(total, dist.ReduceOp.MAX, group)
        time.sleep(0.1)
        dist.destroy_process_group(group)
    threads = [thread.name for thread in threading.enumerate()]
    dist.barrier()
    dist.destroy_process_group()
os.write(1, f"{total} {threads}\n".encode())
os._exit(0)  # on a busy machine, unloading PyTorch takes longer than the stall timeout
