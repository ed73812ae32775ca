"""Files that calls leave open are flushed and closed, as a script's would be.

Python's collector of cycles may close a file's descriptor before the buffer above it, and then the
data is lost. A call's globals are often a cycle, and at exit so is the module that holds `state`.
So we see to it that such files are freed by their reference counts, which keeps the order.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import weakref

from rankguard._wire import job, script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_in_use: list[dict[str, Any]] = []  # the globals of the call that runs
_held: list[weakref.finalize[Any, Any]] = []


class _Witness:
    """It dies with the globals that hold it."""


def install() -> None:
    """Before the program can register an exit handler, so that ours runs after all of those."""
    script.on_globals.append(_in_use.append)
    os.register_at_fork(after_in_child=script.on_globals.clear)
    atexit.register(_release)


def hold() -> None:
    """After a call: keep the files in its globals from the collector, until those are gone."""
    while _in_use:
        names = _in_use.pop()
        if files := [value for value in list(names.values()) if isinstance(value, io.IOBase)]:
            names["__rankguard_files__"] = witness = _Witness()
            release = weakref.finalize(witness, files.clear)
            release.atexit = False
            _held[:] = [*(one for one in _held if one.alive), release]


def _release() -> None:
    job.state.clear()
    if _held:
        gc.collect()
