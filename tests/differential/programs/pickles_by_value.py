# ranks: 1
"""Task frameworks send these to their workers."""

import pickle
import subprocess
import sys

import cloudpickle

leave = sys.exit
work = cloudpickle.dumps((lambda: leave(4), SystemExit(2), sys.excepthook))
print(pickle.loads(work)[1].code)
WORKER = "import pickle, sys; pickle.load(sys.stdin.buffer)[0]()"
print(subprocess.run([sys.executable, "-c", WORKER], input=work, env={}).returncode)
