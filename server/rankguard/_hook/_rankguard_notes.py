"""Notes of a tracker's runs, in the state folder. A folder that hangs costs the program one wait.

Like its neighbours, this keeps to the syntax of 3.6 and imports nothing of rankguard.
"""

import _thread
import contextlib
import json
import os

_WAIT = 5.0
_overdue: "list[_thread.LockType]" = []  # one for each write that outlasted the wait


def add(path: str, note: object) -> None:
    """The note is dropped if an earlier one has yet to be written."""

    def write() -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with contextlib.suppress(OSError), open(os.open(path, flags, 0o600), "w") as file:
            file.write(line)
        writing.release()

    if any(lock.locked() for lock in _overdue):
        return
    line, writing = json.dumps(note) + "\n", _thread.allocate_lock()
    writing.acquire()
    try:
        _thread.start_new_thread(write, ())
    except RuntimeError:  # some Pythons start no thread while they exit
        write()
    if writing.acquire(timeout=_WAIT):
        writing.release()
    else:
        _overdue.append(writing)
