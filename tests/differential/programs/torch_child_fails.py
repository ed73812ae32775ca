# builds: mpich
# forms: local
# ranks: 1
"""A child makes a torch group of its own and raises. The rank does not mind."""

import subprocess
import sys
import time

CHILD = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
raise ValueError("no such kernel")
"""
print(subprocess.run([sys.executable, "-c", CHILD]).returncode)
time.sleep(2)
print("went on")
