# shell: script -qec "${*@Q}" /dev/null
# forms: alone
# builds: mpich
# ranks: 1
"""What a pager or a progress display does with each of its streams."""

import os
import termios
import tty

for fd in range(3):
    before = termios.tcgetattr(fd)
    tty.setraw(fd)
    os.write(max(fd, 1), b"raw\n")
    termios.tcsetattr(fd, termios.TCSADRAIN, before)
    os.write(max(fd, 1), b"cooked\n")
