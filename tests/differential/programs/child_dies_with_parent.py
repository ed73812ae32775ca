# forms: local inside front
"""A helper holds the output until its parent is gone, and then has a last word."""

import os
import time

parent = os.getpid()
if os.fork() == 0:
    while os.getppid() == parent:
        time.sleep(0.1)
    print("orphaned")
