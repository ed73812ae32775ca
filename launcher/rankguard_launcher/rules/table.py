"""A party's rules, by event and stage. A row that leaves a stage out does not load."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

from rankguard_launcher.model.protocol import Message

Messages = list[tuple[int, Message]]  # each with the rank that it is from, or for
Stages = frozenset[type]


def nothing(*_: object) -> None:
    """It cannot come then, or no longer matters."""


class Table:
    def __init__(self, stages: Any) -> None:
        """`stages` is their union. Nothing happens in the last, so it has no column."""
        *self._live, self._last = get_args(stages)
        self.columns = [frozenset({stage}) for stage in self._live]
        self.rows: dict[tuple[type, object], dict[type, Callable[..., None]]] = {}

    def add(self, event: type, key: object, row: Mapping[Stages, Callable[..., None]]) -> None:
        """`key` tells two rows for one kind of event apart."""
        named = [stage for some in row for stage in some]
        if len(named) != len(self._live) or set(named) != set(self._live):
            raise TypeError(f"the rules for {event.__name__} do not name each stage once")
        if (event, key) in self.rows:
            raise TypeError(f"{event.__name__} has two rows")
        self.rows[event, key] = {stage: rule for some, rule in row.items() for stage in some}
        self.rows[event, key][self._last] = nothing

    def rule(self, event: Message, key: object, stage: object) -> Callable[..., None]:
        return self.rows[type(event), key][type(stage)]
