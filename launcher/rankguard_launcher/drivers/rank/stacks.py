"""Python stacks, from processes that may hold the GIL, be blocked in C, or be stopped."""

import time
from collections.abc import Callable
from functools import cached_property

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.worker import Worker

# Other threads than the main one are read for this long; the answer goes out by the limit.
_BUDGET, _LIMIT, _LOOK_EVERY = 0.3, 0.7, 0.01


class Stacks:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def collect(
        self, families: dict[str, list[Process]], done: Callable[[dict[str, str]], object]
    ) -> None:
        """One text for each family: its Python stacks, or else the state of its processes."""
        from rankguard_launcher.drivers.rank import stack_text

        texts: dict[str, str] = {}
        hurry_at, give_up_at = time.monotonic() + _BUDGET, self._loop.now + _LIMIT

        def read() -> None:
            for name, family in families.items():
                if self._loop.now < give_up_at:
                    texts[name] = stack_text.of(family, hurry_at)

        def look() -> None:
            if len(texts) < len(families) and self._loop.now < give_up_at:
                self._loop.later(_LOOK_EVERY, look)
                return
            late = "reading it took too long"
            done({n: texts.get(n) or stack_text.states(families[n], late) for n in families})

        self._worker.do(read)
        look()

    @cached_property
    def _worker(self) -> Worker:
        """The interpreter's file may be on a dead server, and its memory in swap."""
        return Worker(self._loop)
