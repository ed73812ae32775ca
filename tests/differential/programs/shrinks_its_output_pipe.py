# shell: "$@" | cksum
# ranks: 1
# builds: mpich
# forms: local front
"""Makes its output pipe as small as can be, and fills it without copying."""

import fcntl
import os

fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 4096)
with open(__file__, "rb") as source:
    for _ in range(500):
        os.sendfile(1, source.fileno(), 0, 64)
