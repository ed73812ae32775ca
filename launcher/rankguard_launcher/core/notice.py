"""Agreeing on the step at which all ranks stop. rankguard/_progress.py has the ranks' side."""

from rankguard_launcher.protocol import Frozen


class Agreement:
    def __init__(self, ranks: set[int]) -> None:
        self.waiting = set(ranks)
        self.step: int | None = None  # None: no rank counts steps, so any step will do
        self.heard = False
        self.decided = False

    def add(self, rank: int, answer: Frozen) -> None:
        self.waiting.discard(rank)
        self.heard |= answer.heard
        if answer.step is not None and (self.step is None or answer.step >= self.step):
            self.step = answer.step + 1
