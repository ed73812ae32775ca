"""A sandbox that allows no sockets, up to and including its failure."""

import subprocess
import sys

SANDBOX = """
import sys
def audit(event, _):
    if event.startswith("socket."):
        raise RuntimeError(event)
sys.addaudithook(audit)
sys.exit(3)
"""
print(subprocess.call([sys.executable, "-c", SANDBOX]))
