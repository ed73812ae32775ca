"""It sweeps up every process below it, and must find only its own."""

import subprocess

import psutil

subprocess.Popen(["sleep", "100"])
children = psutil.Process().children(recursive=True)
for child in children:
    child.terminate()
print([child.wait() for child in children])
