# shell: script -qec "stty rows 40 cols 132; ${*@Q}" /dev/null
# forms: alone
# builds: mpich
# ranks: 1
import os
import sys

print([os.isatty(fd) for fd in range(3)], os.get_terminal_size(1), flush=True)
print(os.get_terminal_size(2), sys.stdout.line_buffering)
