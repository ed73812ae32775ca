# shell: seq 1600000 | "$@"
# builds: openmpi mpich
# forms: alone
# ranks: 1
import sys
import time
import zlib

time.sleep(1)
print(zlib.crc32(sys.stdin.buffer.read()))
