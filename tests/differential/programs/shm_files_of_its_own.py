# shell: mkdir /dev/shm/torch_data; echo samples >/dev/shm/torch_data/train.bin; "$@"
# forms: local inside front
import mmap
import time

from mpi4py import MPI

maps = []
with open("/dev/shm/torch_data/train.bin", "r+b") as file:
    maps.append(mmap.mmap(file.fileno(), 0))
for name in ("torch_cache.bin", "nccl-notes.txt", "mpich_results", "psm_table", "sem.mine"):
    with open(f"/dev/shm/{name}.{MPI.COMM_WORLD.rank}", "w+b") as file:
        file.write(name.encode())
        file.flush()
        maps.append(mmap.mmap(file.fileno(), 0))
time.sleep(1.2)
