"""Learn that the interpreter has begun to exit, and with what, before it waits for anything.

An exception that is printed proves nothing, since C code may print one and go on. So we wait
for the exit itself, and sys.excepthook stays the program's own.

This module and its neighbours keep to the syntax of 3.6 and import only what is built in.
"""

import _functools  # type: ignore[import-not-found]
import _thread
import atexit
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Listener = Callable[[int, BaseException | None], None]

_listeners: "list[tuple[int, Listener]]" = []
_outcome: "tuple[int, BaseException | None] | None" = None
_is_embedded = not getattr(sys, "orig_argv", True)  # then its host chooses the exit status


def on_exit(listener: "Listener") -> None:
    """Call back once, in this process only, with the exit status and the exception behind it."""
    _listeners.append((os.getpid(), listener))


def status() -> int:
    """In an exit handler: the status that this process is leaving with."""
    return (_outcome or _uncaught())[0]


def watch() -> None:
    atexit.register(_begin_exit)
    if not _is_embedded:
        _watch_system_exit()


def is_watched() -> bool:
    return isinstance(SystemExit.__dict__["code"], property)


def go_before_threads(threading: "Any") -> None:
    """Python waits for its threads, and then runs the exit handlers, with ours last."""
    wait_for_threads = threading._shutdown

    def _shutdown() -> None:
        _begin_exit()
        wait_for_threads()

    threading._shutdown = _shutdown


def _uncaught() -> "tuple[int, BaseException | None]":
    traceback = getattr(sys, "last_traceback", None)
    goes_on = _is_embedded or sys.flags.inspect or hasattr(sys, "ps1")
    if not traceback or traceback.tb_frame.f_back or goes_on:
        return 0, None
    error = getattr(sys, "last_value", None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1, error


def _begin_exit() -> None:
    if _is_at_top():
        _announce(_outcome or _uncaught())


def _is_at_top() -> bool:
    """Whether it is the interpreter that calls, and not a program that runs exit handlers."""
    frame: Any = sys._getframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name == "_shutdown"):
        frame = frame.f_back
    return frame is None


def _announce(outcome: "tuple[int, BaseException | None]") -> None:
    global _outcome
    _outcome = outcome[0], None  # an exception would keep the program's frames alive
    while _listeners:
        pid, listener = _listeners.pop(0)
        if pid == os.getpid():
            listener(*outcome)


def _watch_system_exit() -> None:
    """No hook sees an uncaught SystemExit, but the interpreter must read its `code`.

    To edit a built-in type is fragile, and Python has no public way. sys.excepthook skips
    SystemExit, an exit handler is not told the status, and a wrapper of sys.exit misses `raise`.
    Yet mpi4py's MPI_Finalize comes before the process exits, so without this a rank that calls
    sys.exit(7) would hang its job unseen. What we learn is only a hint, and ends nothing by itself.
    """
    slot, main_thread = SystemExit.__dict__["code"], _thread.get_ident()

    def get_code(error: SystemExit) -> "Any":
        code = slot.__get__(error)
        if _listeners and _is_at_top() and _thread.get_ident() == main_thread:
            _announce((code & 0xFF if isinstance(code, int) else int(code is not None), error))
        return code

    namespace = gc.get_referents(SystemExit.__dict__)[0]
    namespace["code"] = property(get_code, slot.__set__, slot.__delete__, slot.__doc__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    if sys.hexversion < 0x030C0000:
        spent: Any = (None for _ in ())
        spent.close()
        sys.exit = _Exit(spent.throw, SystemExit)


class _Exit(_functools.partial):  # type: ignore[misc]
    """Before 3.12, sys.exit makes no exception whose code is read. A spent generator's throw
    does, from the same arguments, and adds no frame."""

    def __init__(self, *_: object) -> None:
        self.__name__ = self.__qualname__ = "exit"
        self.__module__, self.__doc__ = "sys", sys.exit.__doc__

    def __repr__(self) -> str:
        return "<built-in function exit>"

    def __reduce__(self) -> str:
        return "exit"
