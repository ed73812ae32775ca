# ranks: 1
"""A tracer that is never turned off sees whose code runs."""

import atexit
import os
import sys

files = set()
atexit.register(lambda: print(sorted(files)))
sys.settrace(lambda frame, *_: files.add(os.path.dirname(frame.f_code.co_filename)))
import colorsys  # noqa: E402, F401
