"""Answers the hub's surveys, and holds back the signals that would spoil an answer."""

from collections.abc import Awaitable, Callable

from rankguard_launcher.drivers.agent.plugin import Facts
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system.loop import Loop


class Surveys:
    def __init__(
        self,
        loop: Loop,
        gather: Callable[[str, float], Awaitable[Facts]],
        send: Callable[[p.Message], object],
    ) -> None:
        self._loop, self._gather, self._send = loop, gather, send
        self._urgent = 0  # surveys of processes that are about to be signalled
        self._held: list[Callable[[], object]] = []

    @property
    def is_urgent(self) -> bool:
        return self._urgent > 0

    def answer(self, order: p.Survey) -> None:
        self._loop.start(self._answer(order))

    def after_urgent(self, act: Callable[[], object], patience: float) -> None:
        """Hold the act until those are answered, for `patience` seconds at most."""
        self._held.append(act)
        if self.is_urgent and patience > 0:
            self._loop.later(patience, self.release)
        else:
            self.release()

    def release(self) -> None:
        while self._held:
            self._held.pop(0)()

    async def _answer(self, order: p.Survey) -> None:
        is_urgent = order.purpose in (p.BEFORE_TERM, p.TIMEOUT)
        self._urgent += is_urgent
        with self._loop.only_watching():
            facts = await self._gather(order.purpose, self._loop.now + p.SURVEY_TIME[order.purpose])
            self._send(p.Snapshot(order.number, facts))
        self._urgent -= is_urgent
        if not self.is_urgent:
            self.release()
