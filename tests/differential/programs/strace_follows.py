# run: strace -f -qq -e trace=mkdir,mkdirat -e signal=all python task.py
# ranks: 1
# builds: mpich
"""A tracer would show any signal that came."""

import os
import time

os.mkdir("made")
time.sleep(1.2)
print("traced")
