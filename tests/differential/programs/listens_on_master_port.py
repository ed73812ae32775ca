# shell: port=$(python task.py pick); MASTER_ADDR=127.0.0.1 MASTER_PORT=$port "$@"
# builds: mpich
# forms: local inside front
# ranks: 1
"""Frameworks other than torch meet at these variables too."""

import os
import socket
import sys

with socket.create_server(("127.0.0.1", int(os.environ.get("MASTER_PORT", 0)))) as server:
    print(server.getsockname()[1] if sys.argv[1:] else "listening")
