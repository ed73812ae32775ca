# forms: local inside front
# varies: (?m)^.*(resource_tracker|warnings.warn).*\n
"""Python's resource tracker removes the block, after the program has gone."""

from multiprocessing import shared_memory

block = shared_memory.SharedMemory(create=True, size=4096)
block.buf[:2] = b"ok"
print(bytes(block.buf[:2]))
block.close()
