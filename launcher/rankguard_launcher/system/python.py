"""Running one of our own modules in a new interpreter."""

import sys


def command(module: str, *arguments: str, function: str = "main") -> list[str]:
    """Unlike -m, this keeps the working folder off the path, where a file could hide ours."""
    load = f"gc.disable(); import {module} as m; gc.freeze(); gc.enable()"  # imports are no garbage
    code = f"import gc, sys; sys.path[:] = filter(None, sys.path); {load}; m.{function}()"
    return [sys.executable, "-c", code, *arguments]
