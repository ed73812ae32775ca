# forms: alone
# builds: mpich oldest newest
# ranks: 1
"""Beyond what a launcher gives, a new Python has three."""

import subprocess
import sys

COUNT = "import os; print(sorted(os.listdir('/proc/self/fd')), os.open('.', 0))"
subprocess.run([sys.executable, "-c", COUNT], check=True)
