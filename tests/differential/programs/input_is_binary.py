# shell: head -c 50000 "$(command -v bash)" | "$@"
# ranks: 1
import sys
import zlib

print(zlib.crc32(sys.stdin.buffer.read()))
