"""Copying bytes on a thread: input to a rank, or a rank's output once its agent has died."""

import _thread
import contextlib
import os
import select

from rankguard_launcher.system.writer import write_fully


def start(source: int, sink: int) -> None:
    """Copy until either end closes, and then close both. It reads no further than the sink does."""
    _thread.start_new_thread(_copy, (source, sink))


def _copy(source: int, sink: int) -> None:
    poller = select.poll()
    poller.register(source, select.POLLIN)
    poller.register(sink, select.POLLRDHUP)
    with contextlib.suppress(OSError), open(source, "rb", 0), open(sink, "wb", 0):
        while sink not in dict(poller.poll()) and (data := os.read(source, 1 << 16)):
            write_fully(sink, data)
