# shell: "$@" 2>&1 | { sleep 7; wc -c; }
# builds: mpich
# forms: local
import sys

sys.stderr.write("x" * 50_000)
