# shell: chmod 777 . tmp; ulimit -u 40; $(as_user 54321) "$@"
# builds: mpich
# forms: local front
"""Uses up its user's processes, and then gives them back."""

import contextlib
import threading
import time

done = threading.Event()
with contextlib.suppress(RuntimeError):
    while True:
        threading.Thread(target=done.wait).start()
time.sleep(1.5)
done.set()
print("reached the limit")
