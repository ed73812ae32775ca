# ranks: 1
import subprocess
import sys

for ending in (
    "import os\nwhile True: os.open('.', 0)",
    "def down(): down()\ndown()",
    "import sys; sys.modules.clear(); sys.exit(3)",
    "import sys; sys.setrecursionlimit(8); sys.exit(4)",
    "class Odd(Exception):\n def __str__(self): raise TypeError\nraise Odd",
):
    print(subprocess.call([sys.executable, "-c", ending]), flush=True)
