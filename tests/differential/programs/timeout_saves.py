# run: sh -c 'timeout 100 python task.py; echo done $?'
"""The script's own TERM makes the program save."""

import os
import signal
import time

stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
os.kill(os.getppid(), signal.SIGALRM)  # which tells timeout that the time is up
while not stop:
    time.sleep(0.01)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("saved")
