# ranks: 1
# varies: (?m)^  .*\n
# builds: mpich oldest newest
# forms: local
"""An optional package is broken. The program shows why, and does without."""

import os
import sys
import traceback

os.mkdir("mlflow")
with open("mlflow/__init__.py", "w") as file:
    file.write("import warnings\nwarnings.warn('old', stacklevel=2)\nraise ImportError('broken')\n")
sys.dont_write_bytecode = True
try:
    import mlflow  # noqa: F401
except ImportError:
    traceback.print_exc()
print("without tracking")
