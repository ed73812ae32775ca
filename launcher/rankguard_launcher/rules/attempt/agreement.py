"""Agreeing on the step at which all ranks stop. rankguard/_progress.py has the ranks' side."""

from math import inf

from rankguard_launcher.model.protocol import StepFrozen


class Agreement:
    def __init__(self, ranks: set[int], until: float) -> None:
        self.until = until  # infinite once it is decided
        self.heard = False
        self._waiting = set(ranks)
        self._step: int | None = None  # None: no rank counts steps, so any step will do

    def add(self, rank: int, answer: StepFrozen) -> bool:
        """True if that was the last answer that it needed."""
        self._waiting.discard(rank)
        self.heard |= answer.heard
        if answer.step is not None and (self._step is None or answer.step >= self._step):
            self._step = answer.step + 1
        return not self._waiting and self.until < inf

    def decide(self) -> int | None:
        self.until = inf
        return self._step
