# shell: python task.py "$@"
# builds: mpich
# forms: local front
"""As with systemd's socket activation, the caller hands down a socket."""

import os
import socket
import subprocess
import sys

if sys.argv[1:]:
    ours, theirs = socket.socketpair()
    environ = {**os.environ, "LINE": str(theirs.fileno())}
    subprocess.run(sys.argv[1:], env=environ, pass_fds=[theirs.fileno()], check=True)
    theirs.close()
    print(ours.makefile().read())
else:
    socket.socket(fileno=int(os.environ["LINE"])).sendall(b"ready ")
