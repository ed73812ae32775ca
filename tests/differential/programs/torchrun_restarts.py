# builds: mpich
# forms: alone
# shell: TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "$@"
# run: torchrun --standalone --nproc-per-node 2 --max-restarts 1 task.py
# varies: (?m)^\[?[EWI]\d{3,4} .*\n
"""An inner launcher restarts a trainer that fails once."""

import os
import signal
import sys

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if dist.get_rank() == 1:
        sys.exit(3)
    signal.pause()
sys.stdout.write(f"trained {dist.get_rank()}\n")
dist.destroy_process_group()
