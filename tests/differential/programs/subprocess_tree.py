"""Each generation ends in another way, and its parent carries on."""

import os
import signal
import subprocess
import sys

depth = int(sys.argv[1]) if sys.argv[1:] else 0
if depth < 3:
    child = subprocess.run([sys.executable, __file__, str(depth + 1)], start_new_session=depth == 1)
    print(depth, child.returncode, flush=True)
if depth == 3:
    os.kill(os.getpid(), signal.SIGKILL)
if depth == 2:
    os.kill(os.getpid(), signal.SIGTERM)
sys.exit(depth)
