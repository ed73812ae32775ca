# ranks: 1
"""The program takes each for itself, and an unhandled one kills."""

import signal
import subprocess
import sys
import time

seen = []
for signum in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
    signal.signal(signum, lambda signum, _: seen.append(signum))
    signal.raise_signal(signum)
time.sleep(1.2)
print(seen)
print(subprocess.call([sys.executable, "-c", "import os; os.kill(os.getpid(), 36)"]))
