# run: unshare --pid --fork --mount-proc --net --uts python task.py
import os
import subprocess
import sys

print(os.getpid(), subprocess.call([sys.executable, "-c", "raise SystemExit(2)"]))
