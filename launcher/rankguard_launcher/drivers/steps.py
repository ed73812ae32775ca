"""When a party's rules take a step: at the end of a turn that brought events, and at a deadline."""

from collections.abc import Callable

from rankguard_launcher.model.protocol import Message
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.system.loop import Alarm, Loop


class Steps:
    def __init__(self, loop: Loop, step: Callable[[Messages], float], source: int) -> None:
        """`step` returns the next deadline. `source` is that of an event that names none."""
        self.events: Messages = []
        self._loop, self._step, self._source = loop, step, source
        self.wake_at = Alarm(loop, lambda: loop.soon(self._take)).set

    def post(self, event: Message, source: int | None = None) -> None:
        if not self.events:
            self._loop.soon(self._take)
        self.events.append((self._source if source is None else source, event))

    def _take(self) -> None:
        events, self.events = self.events, []
        self.wake_at(self._step(events))
