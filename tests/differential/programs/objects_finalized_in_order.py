# ranks: 1
"""What a failed program's frames hold is released as it would be, so its file is flushed."""

import subprocess
import sys

PROGRAM = """
import atexit
class Writer:
    def __del__(self): print("closed")
def main():
    writer, file = Writer(), open("unflushed", "a")
    file.write("kept")
    atexit.register(print, "handler")
    raise {}
main()
"""
for error in ("SystemExit(2)", "ValueError", "KeyboardInterrupt"):
    print(subprocess.call([sys.executable, "-c", PROGRAM.format(error)]), flush=True)
