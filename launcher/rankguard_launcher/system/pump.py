"""Copying input to a rank that the launcher would not, or not reliably, bring it to."""

import _thread
import contextlib
import os
import select


def start(source: int, sink: int) -> None:
    """Copy until either end closes, and then close both. It reads no further than the sink does."""
    _thread.start_new_thread(_copy, (source, sink))


def _copy(source: int, sink: int) -> None:
    poller = select.poll()
    poller.register(source, select.POLLIN)
    poller.register(sink, select.POLLRDHUP)
    with contextlib.suppress(OSError), open(source, "rb", 0) as reader, open(sink, "wb") as writer:
        while sink not in dict(poller.poll()) and (data := os.read(reader.fileno(), 1 << 16)):
            writer.write(data)
            writer.flush()
