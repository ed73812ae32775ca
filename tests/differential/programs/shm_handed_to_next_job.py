# shell: "$@" write; "$@" read
# builds: mpich
# forms: local inside front
# ranks: 1
"""Shared memory under /dev/shm that is meant to outlive its job."""

import sys
from multiprocessing import resource_tracker, shared_memory

if sys.argv[1] == "write":
    block = shared_memory.SharedMemory("psm_dataset", create=True, size=8)
    resource_tracker.unregister("/psm_dataset", "shared_memory")
    block.buf[:] = b"a sample"
else:
    with open("/dev/shm/psm_dataset") as file:
        print(file.read())
