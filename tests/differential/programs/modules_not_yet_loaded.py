"""gevent and its like must patch these before anything has imported them."""

import sys

EARLY = {"socket", "ssl", "threading", "signal", "select", "json", "logging", "ctypes", "re"}
print(sorted(EARLY & set(sys.modules)))
