"""Has a rank that dies of SEGV, BUS, ABRT, ILL or FPE print its Python stack first.

Nothing outside the process can see that stack, so this borrows faulthandler, until the program
wants it. It is only for the rank itself: a child's crash may be handled, and must stay silent.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_original: "dict[str, Any]" = {}  # faulthandler's own functions
_is_ours = _is_theirs = False


def watch() -> None:
    global _is_ours
    if not _original:
        _borrow()
    if not (_is_ours or _is_theirs or _original["is_enabled"]()):
        _original["enable"](2)
        _is_ours = True


def step_aside() -> None:
    """Open MPI sets its own handler only where there is none. Ours goes on top afterwards."""
    global _is_ours
    if _is_ours:
        _is_ours = False
        _original["disable"]()


def _borrow() -> None:
    was_loaded = "faulthandler" in sys.modules
    _original.update(vars(__import__("faulthandler")))
    if not was_loaded:
        del sys.modules["faulthandler"]
    sys.modules["_rankguard_imports"].after("faulthandler", _hide)
    os.register_at_fork(after_in_child=step_aside)


def _hide(module: "Any") -> None:
    """To the program it is off, until the program turns it on."""

    def enable(*args: "Any", **kwargs: "Any") -> "Any":
        step_aside()
        return _original["enable"](*args, **kwargs)

    def disable() -> "Any":
        global _is_theirs
        _is_theirs = True
        step_aside()
        return _original["disable"]()

    def is_enabled() -> bool:
        return not _is_ours and _original["is_enabled"]()

    for function in (enable, disable, is_enabled):
        function.__module__, function.__qualname__ = "faulthandler", function.__name__
        function.__doc__ = _original[function.__name__].__doc__
        setattr(module, function.__name__, function)
