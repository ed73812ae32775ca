"""Runs until it has a stop notice."""

import time

import rankguard

started = time.monotonic()
while not rankguard.should_stop():
    time.sleep(0.05)
print(f"stopped after {time.monotonic() - started:.0f} s")
