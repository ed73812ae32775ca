"""Learn that this program is failing at the moment it does, before exit handlers run.

This module and its neighbour run in whatever Python the job's command starts, with or without
rankguard installed. They keep to the syntax of 3.6 and import only what is built in.
"""

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_code = SystemExit.__dict__["code"]
_listeners: "list[Callable[[int, BaseException], None]]" = []


def _keep_interrupted() -> None:
    """Before 3.12, an eval in an import makes Python forget to die of SIGINT. Remind it."""
    try:  # noqa: SIM105
        exec("raise KeyboardInterrupt")
    except KeyboardInterrupt:
        pass


def on_failure(callback: "Callable[[int, BaseException], None]") -> None:
    """Call back with the exit status and the exception when one ends this process."""
    pid = os.getpid()
    earlier_hook = sys.excepthook
    _listeners.append(callback)

    def will_exit() -> bool:
        return os.getpid() == pid and not (sys.flags.inspect or hasattr(sys, "ps1"))

    def excepthook(kind: "Any", error: BaseException, traceback: "Any") -> None:
        try:
            earlier_hook(kind, error, traceback)
        finally:
            if getattr(sys, "last_value", None) is error and will_exit():
                callback(130 if isinstance(error, KeyboardInterrupt) else 1, error)
                if kind is KeyboardInterrupt:
                    _keep_interrupted()

    def get_code(error: SystemExit) -> "Any":
        code = _code.__get__(error)
        # Only the interpreter itself asks with no Python frame above.
        if sys._getframe().f_back is None and will_exit():
            status = code & 0xFF if isinstance(code, int) else int(code is not None)
            if status:
                for listener in _listeners:
                    listener(status, error)
        return code

    def exit(status: "Any" = None) -> "Any":
        raise SystemExit(status)  # before 3.12 the original makes no object whose code is read

    exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", sys.exit.__doc__
    sys.excepthook, sys.exit = excepthook, exit
    # No hook sees an uncaught SystemExit, and sys.exit alone would miss `raise SystemExit`
    # and misjudge one that is caught. But the interpreter must read its `code`.
    namespace = gc.get_referents(SystemExit.__dict__)[0]
    namespace["code"] = property(get_code, _code.__set__, _code.__delete__)
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
