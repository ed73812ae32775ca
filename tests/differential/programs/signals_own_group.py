# builds: mpich oldest newest
# forms: local inside front
import os
import signal
import subprocess
import time

for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT):
    helper = subprocess.Popen(["sleep", "100"])
    signal.signal(signum, lambda signum, _: print("caught", signum))
    os.killpg(0, signum)
    print(helper.wait())
time.sleep(0.5)
