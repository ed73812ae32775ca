"""The hub's events and orders, kept beside the record. See docs/record.md."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankguard_launcher import __version__
from rankguard_launcher.model import masking
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.data import Data

FORMAT = 1
KEPT = 2000  # entries from the start of the job, and as many from its end
_LONGEST_TEXT, _LONGEST_LIST = 300, 8
_Entry = tuple[int, float, str, int, p.Message]  # the step, its time, "from" or "to", and the rank
_Messages = Sequence[tuple[int, p.Message]]


class Trace:
    def __init__(self, setup: dict[str, Any]) -> None:
        """`setup` is what the rules began with."""
        self._head = {"format": FORMAT, "release": __version__, **_masked(setup)}
        self._first: list[_Entry] = []
        self._last: deque[_Entry] = deque(maxlen=KEPT)
        self._steps = self._count = 0
        self._progress: dict[tuple[int, bool, str], p.Message] = {}
        self._progress_at = 0.0

    def add(self, now: float, events: _Messages, orders: _Messages) -> None:
        """Of steady progress, only the latest word of each rank is kept: it alone has an effect."""
        orders = [pair for pair in orders if not isinstance(pair[1], p.Ping)]
        if orders or not all(isinstance(event, p.Progress) for _, event in events):
            self._settle_progress()
            self._append(now, events, orders)
            return
        for rank, event in events:
            assert isinstance(event, p.Progress)
            key = rank, event.advanced, event.source
            self._progress.pop(key, None)
            self._progress[key], self._progress_at = event, now

    def snapshot(self) -> Callable[[], str]:
        """The text as of now, to be made later."""
        self._settle_progress()
        first, last = list(self._first), list(self._last)
        head = self._head | {"omitted": self._count - len(first) - len(last)}
        parts = {"first": first, "last": last}
        return lambda: json.dumps(head | {k: list(map(_plain_entry, v)) for k, v in parts.items()})

    def _settle_progress(self) -> None:
        if self._progress:
            self._append(self._progress_at, [(r, e) for (r, *_), e in self._progress.items()], ())
            self._progress.clear()

    def _append(self, now: float, events: _Messages, orders: _Messages) -> None:
        self._steps += 1
        for way, messages in ("from", events), ("to", orders):
            self._count += len(messages)
            room = KEPT - len(self._first)
            self._first += [(self._steps, now, way, *pair) for pair in messages[:room]]
            self._last += [(self._steps, now, way, *pair) for pair in messages[room:][-KEPT:]]


def _masked(head: dict[str, Any]) -> dict[str, Any]:
    return head | {"settings": masking.settings(head["settings"])} if "settings" in head else head


def _plain_entry(entry: _Entry) -> dict[str, Any]:
    step, now, way, rank, message = entry
    kind = type(message).__name__
    return {"step": step, "at": now, way: rank, "kind": kind, "fields": _plain(message)}


def _plain(value: Any) -> Any:
    if isinstance(value, Data):
        return {name: _plain(field) for name, field in value.given().items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value[:_LONGEST_LIST]))
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value


def load(path: str) -> dict[str, Any]:
    """Raises OSError, or ValueError with the reason."""
    with open(path, "rb") as file:
        text = file.read()
    try:
        document: dict[str, Any] = json.loads(text)
        if document["format"] == FORMAT:
            deque(lines(document), 0)
            return _masked(document)  # as an earlier release did not
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is damaged") from None
    raise ValueError("it needs a newer rankguard")


def lines(document: dict[str, Any]) -> Iterator[str]:
    yield from map(_line, document["first"])
    if document["omitted"]:
        yield f"[{document['omitted']} entries are left out]"
    yield from map(_line, document["last"])


def _line(entry: dict[str, Any]) -> str:
    way = "from" if "from" in entry else "to"
    others = {p.HUB: "here" if way == "from" else "all", p.HERE: "here"}
    party = others.get(entry[way], f"rank {entry[way]}")
    fields = " ".join(f"{name}={value!r}" for name, value in entry["fields"].items())
    return f"{entry['at']:10.3f}  {f'{way} {party}':14} {entry['kind']} {fields}".rstrip()
