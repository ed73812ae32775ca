"""Running one of our own modules in a new interpreter."""

import sys


def command(module: str, *arguments: str) -> list[str]:
    """Unlike -m, this keeps the working folder off the path, where a file could hide ours."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {module} as m; m.main()"
    return [sys.executable, "-c", code, *arguments]
