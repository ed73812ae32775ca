# builds: mpich
# forms: torchrun
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
total = torch.zeros(1)
for strategy in ("file_descriptor", "file_system"):
    torch.multiprocessing.set_sharing_strategy(strategy)
    loader = DataLoader(torch.arange(64.0), batch_size=8, num_workers=1, persistent_workers=True)
    total += sum(batch.sum() for batch in loader)
dist.all_reduce(total)
sys.stdout.write(f"{total}\n")
dist.destroy_process_group()
