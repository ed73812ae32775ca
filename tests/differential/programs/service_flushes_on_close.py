# forms: local inside front
# builds: mpich
"""A tracker's service, in a session of its own, saves when its socket closes."""

import os
import socket
import threading

ours, theirs = socket.socketpair()
if os.fork() == 0:
    os.setsid()
    ours.close()
    metrics = theirs.makefile().read()
    threading.Event().wait(0.5)
    os.write(2, f"synced {metrics}\n".encode())
    os._exit(0)
ours.sendall(b"loss=1")
