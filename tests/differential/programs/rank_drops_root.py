import os
import sys
import time

os.setgid(65534)
os.setuid(65534)
time.sleep(1.2)
print(os.getuid(), flush=True)
if os.fork() == 0:
    sys.exit(3)
print(os.wait()[1])
