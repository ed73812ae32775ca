# builds: mpich
# forms: local inside front
"""The child waits for an answer, as an upload does, and the launcher waits for the child."""

import os
import select

if os.fork() == 0:
    select.select([os.pipe()[0]], [], [], 1)
    print("uploaded")
