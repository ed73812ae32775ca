"""Asking every supervisor how its rank is, for a subcommand or for the stall watchdog."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import SURVEY_TIME, Snapshot, Survey
from rankguard_launcher.rules.hang.stacks import Facts, grouped
from rankguard_launcher.system.loop import Loop

_TRAVEL_TIME = 0.2


class Surveys:
    def __init__(self, loop: Loop, broadcast: Callable[[Survey], object]) -> None:
        self._loop, self._broadcast = loop, broadcast
        self._numbers = itertools.count()
        self._open: dict[int, tuple[int, dict[int, Any], Callable[[Facts], object]]] = {}

    def start(self, purpose: str, expected: int, done: Callable[[Facts], object]) -> None:
        """Call back with the answers that come in time."""
        number = next(self._numbers)
        self._open[number] = expected, {}, done
        self._broadcast(Survey(number, purpose))
        wait = SURVEY_TIME[purpose] + _TRAVEL_TIME if expected else 0
        self._loop.later(wait, lambda: self._close(number))

    def hear(self, rank: int, snapshot: Snapshot) -> None:
        if survey := self._open.get(snapshot.survey):
            expected, answers, _ = survey
            answers[rank] = snapshot.facts
            if "sent_at" in snapshot.facts:
                snapshot.facts["arrived_at"] = time.time()
            if len(answers) >= expected:
                self._close(snapshot.survey)

    def _close(self, number: int) -> None:
        if survey := self._open.pop(number, None):
            with self._loop.only_watching():
                survey[2](survey[1])


def stacks_text(facts: Facts, every_rank: bool = False) -> str:
    """The task's stack, then the ranks' in groups, the rarest first."""
    task = facts.get(0, {}).get("task_stack")
    groups = grouped(facts)
    if every_rank:
        groups = [([rank], facts[rank]["stack"]) for ranks, _ in groups for rank in ranks]
    blocks = [("the task", task)] if task else []
    blocks += [(text.ranks(ranks), stack) for ranks, stack in groups]
    return "".join(f"== {title} ==\n{stack}\n\n" for title, stack in blocks)
