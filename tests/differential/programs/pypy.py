# run: pypy3 task.py
# builds: mpich
import os
import subprocess
import sys

if os.fork() == 0:
    sys.exit(3)
print(os.wait()[1], subprocess.call([sys.executable, "-c", "raise SystemExit(4)"]))
