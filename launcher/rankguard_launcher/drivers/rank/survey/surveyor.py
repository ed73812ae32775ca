"""Hands each survey to what answers it, and holds back the signals that would spoil the answer."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from rankguard_launcher.drivers.rank.survey.subject import Facts, Subject
from rankguard_launcher.model import protocol as p

if TYPE_CHECKING:
    from rankguard_launcher.drivers.rank.survey.arrivals import Arrivals
    from rankguard_launcher.drivers.rank.survey.stacks import Stacks
    from rankguard_launcher.drivers.rank.survey.usage import Usage


class Surveyor:
    def __init__(self, of: Subject, send: Callable[[p.Message], object]) -> None:
        self._of, self._loop, self._send = of, of.runtime.loop, send
        self._urgent = 0  # surveys of processes that are about to be signalled
        self._is_closed = False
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

    async def keep_reading_stacks(self) -> None:
        """For where a scheduler's TERM may kill the program at the very moment that we get ours."""
        loop, started = self._loop, self._loop.now
        while not self._is_closed:
            await loop.sleep(min(max((loop.now - started) / 10, 0.5), 30))
            with loop.only_watching():
                await self._stacks.remember()

    def close(self) -> None:
        self._is_closed = True

    async def _answer(self, order: p.Survey) -> None:
        is_urgent = order.purpose in (p.PARTING, p.TIMEOUT)
        self._urgent += is_urgent
        with self._loop.only_watching():
            facts = await self._facts(order.purpose, self._loop.now + p.SURVEY_TIME[order.purpose])
            self._send(p.Snapshot(order.number, facts))
        self._urgent -= is_urgent
        if not self.is_urgent:
            self.release()

    async def _facts(self, purpose: str, deadline: float) -> Facts:
        match purpose:
            case p.STATUS:
                return await self._usage.measure(deadline) | self._of.state()
            case p.STACKS | p.NATIVE:
                return self._of.state() | await self._stacks.on_request(purpose, deadline)
            case p.PARTING:
                return await self._stacks.before_signal(deadline)
            case p.PACE:
                return await self._arrivals.read(deadline)
        from rankguard_launcher.drivers.rank.survey import evidence

        return await evidence.gather(self._of, self._stacks, purpose, deadline)

    @cached_property
    def _usage(self) -> "Usage":
        from rankguard_launcher.drivers.rank.survey.usage import Usage

        return Usage(self._of)

    @cached_property
    def _stacks(self) -> "Stacks":
        from rankguard_launcher.drivers.rank.survey.stacks import Stacks

        return Stacks(self._of)

    @cached_property
    def _arrivals(self) -> "Arrivals":
        from rankguard_launcher.drivers.rank.survey.arrivals import Arrivals

        return Arrivals(self._of)
