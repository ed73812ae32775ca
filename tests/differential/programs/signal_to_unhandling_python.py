# ranks: 1
"""Children are ended by each signal that ends a process, with no word."""

import signal
import subprocess
import sys

for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGRTMIN, signal.SIGRTMAX):
    source = f"import signal; signal.raise_signal({int(signum)})"
    print(subprocess.call([sys.executable, "-c", source]))
