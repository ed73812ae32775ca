# shell: chmod 777 . tmp; ulimit -u 40; $(as_user $((10 ** 6 + $$))) "$@"
# builds: mpich
# forms: local front
"""Uses up its user's processes, and then gives them back. No other test has that user."""

import contextlib
import os
import threading
import time

with open("started", "a") as file:
    file.write(".")
while os.path.getsize("started") < 2:  # or one rank would leave the other no process to start in
    time.sleep(0.01)
done = threading.Event()
with contextlib.suppress(RuntimeError):
    while True:
        threading.Thread(target=done.wait).start()
time.sleep(1.5)
done.set()
print("reached the limit")
