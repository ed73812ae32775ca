# ranks: 1
"""Its own files take the numbers that it closed, and must not be written to or closed."""

import os
import time

os.closerange(3, 65536)
files = [os.open(f"file{n}", os.O_WRONLY | os.O_CREAT) for n in range(20)]
if os.fork() == 0:
    for fd in files:
        os.write(fd, b"child\n")
    os._exit(0)
print(os.wait()[1])
time.sleep(0.3)
