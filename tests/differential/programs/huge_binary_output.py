# shell: "$@" 2> >(cksum >errors) | cksum
# ranks: 1
# builds: mpich
import random
import sys

random.seed(1)
for stream in (sys.stdout, sys.stderr):
    stream.buffer.write(random.randbytes(20_000_000))
    stream.buffer.write(b"\0" * 3_000_000)
