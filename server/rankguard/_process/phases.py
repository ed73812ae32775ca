"""Named stretches of time, for the record and the stall watchdog."""

import contextlib
import itertools
from collections.abc import Iterator

from rankguard._process.attachment import attached

MAX_NAME = 200
_numbers = itertools.count()


@contextlib.contextmanager
def phase(name: str, stall_timeout: float | None = None) -> Iterator[None]:
    """Name a stretch of time in the record, and give it its own stall timeout, in seconds."""
    if stall_timeout is not None:
        stall_timeout = float(stall_timeout)
        if not stall_timeout > 0:
            raise ValueError(f"stall_timeout must be positive, not {stall_timeout}")
    number = next(_numbers)
    attached().tell("enter", number, str(name)[:MAX_NAME], stall_timeout)
    try:
        yield
    finally:
        attached().tell("leave", number)
