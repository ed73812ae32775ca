# varies: (?m)^  .*\n
# ranks: 1
"""Ctrl-C, in effect, while Python waits for its threads."""

import signal
import threading
import time


def interrupt():
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    time.sleep(0.5)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(100)


print("returning", flush=True)
threading.Thread(target=interrupt).start()
