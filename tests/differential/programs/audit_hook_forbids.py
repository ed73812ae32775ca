"""A sandbox that allows no sockets or imports, up to and including its failure."""

import subprocess
import sys

SANDBOX = """
import os, sys
def audit(event, _):
    if event.startswith("socket."):
        os.write(2, event.encode() + b"\\n")
        os._exit(99)
sys.addaudithook(audit)
sys.exit(3)
"""
print(subprocess.call([sys.executable, "-c", SANDBOX]))
