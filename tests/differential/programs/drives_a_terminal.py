import os
import pty
import sys

pid, terminal = pty.fork()
if pid == 0:
    script = "import time\nprint('ready')\nwhile True: time.sleep(0.01)"
    os.execv(sys.executable, [sys.executable, "-c", script])
os.read(terminal, 100)
os.write(terminal, b"\x03")
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
