"""Running one of our own modules in a new interpreter."""

import os
import sys


def command(module: str, *arguments: str, function: str = "main") -> list[str]:
    """Unlike -m, this keeps the working folder off the path, where a file could hide ours."""
    load = f"gc.disable(); import {module} as m; gc.freeze(); gc.enable()"  # imports are no garbage
    code = f"import gc, sys; sys.path[:] = filter(None, sys.path); {load}; m.{function}()"
    return [sys.executable, "-c", code, *arguments]


def thin_parent(function: str, *arguments: str) -> list[str]:
    """It heeds none of Python's variables, unless this very Python may need PYTHONHOME."""
    flags = "-SB" if os.environ.get("PYTHONHOME") else "-ISB"
    path = f"sys.path[:] = *filter(None, sys.path), {os.path.dirname(__file__)!r}"
    code = f"import sys; {path}; import parent; parent.{function}()"
    return [sys.executable, flags, "-c", code, *arguments]
