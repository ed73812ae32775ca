# builds: mpich
# forms: torchrun
import time

import torch.distributed as dist

dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
if dist.get_rank() == 0:
    store.set("result", "42")
dist.barrier()
if dist.get_rank() == 1:
    time.sleep(4)
    print(store.get("result"))
