# shell: PYTHONDEVMODE=1 PYTHONWARNINGS=error PYTHONWARNDEFAULTENCODING=1 "$@"
# ranks: 1
import os
import subprocess
import sys

if os.fork() == 0:
    sys.exit(2)
print(os.wait()[1], subprocess.call([sys.executable, "-bb", "-c", "1 / 0"]))
