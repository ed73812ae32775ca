# ranks: 1
"""The first import of atexit is on another thread, and must not make that the main one."""

import _thread

done = _thread.allocate_lock()
done.acquire()
_thread.start_new_thread(lambda: (__import__("atexit").register(print, "bye"), done.release()), ())
done.acquire()
import threading  # noqa: E402

print(threading.current_thread() is threading.main_thread())
