"""Reading the dumps of PyTorch's flight recorder. One that is not as we expect has no entries."""

import heapq
import io
import pickle
from collections import defaultdict
from math import inf
from typing import Any, NamedTuple, NoReturn

from rankguard_launcher.observe.collectives.members import ALL, WAITS, Member

_RECENT = 8  # for each group: this many of its last, and of those round the first that is open

_NO_TITLES = ("", "undefined", "default_pg")


class Entry(NamedTuple):
    group: str
    title: str
    number: int  # in its group
    name: str
    sizes: str
    is_over: bool
    is_p2p: bool
    entered_at: float
    due_at: float  # when it times out


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a dump holds only plain data")


def read(dumps: list[str]) -> tuple[bytes, list[Entry]]:
    """The dump with the most entries, and the entries of all, the oldest first."""
    found = [(data, _entries(data)) for data in map(bytes.fromhex, dumps)]
    data, entries = max(found, key=lambda pair: len(pair[1]), default=(b"", []))
    merged = heapq.merge(*(some for _, some in found), key=lambda entry: entry.entered_at)
    return data if entries else b"", list(merged)


def _entries(data: bytes) -> list[Entry]:
    try:
        return [
            Entry(
                str(raw["process_group"][0]),
                str(raw["process_group"][1]),
                int(raw["collective_seq_id"]),
                raw["profiling_name"].rpartition(":")[2],
                str(raw["input_sizes"][:1] and raw["input_sizes"][0]),
                bool(raw["retired"] or raw["state"] == "completed"),
                bool(raw["is_p2p"]),
                raw["time_created_ns"] / 1e9,
                raw["time_created_ns"] / 1e9 + raw.get("timeout_ms", inf) / 1e3,
            )
            for raw in _PlainUnpickler(io.BytesIO(data)).load().get("entries", ())
        ]
    except Exception:
        return []


def facts(member: Member, entries: list[Entry]) -> dict[str, Any]:
    """As rules/hang/collectives.py wants them."""
    counts, by_group = dict(member.counts), defaultdict(list)
    collectives, messages = _sorted_out(entries)
    for entry in collectives:
        if counts.get(entry.group):
            by_group[entry.group].append(entry)
    has_p2p = bool(member.sent or messages)
    titles = {name: "the default group" if name == "0" else f"group {name}" for name in counts}
    recent = {}
    for name, own in by_group.items():
        has_p2p |= counts[name] > own[-1].number
        counts[name] = own[-1].number
        titles[name] += f" ({own[-1].title})" if own[-1].title not in _NO_TITLES else ""
        opened = next((at for at, entry in enumerate(own) if not entry.is_over), len(own))
        kept = {*range(opened - 2, opened + _RECENT), *range(len(own) - _RECENT, len(own))}
        recent[name] = [own[at][2:6] for at in sorted(kept) if 0 <= at < len(own)]
    # Gloo counts sends and receives too, and does not record them.
    unsure = [name for name in counts if has_p2p and counts[name] and name not in recent]
    is_mute = member.owes(ALL, WAITS)
    has_answered = member.has_left or not (is_mute or member.link.closed)
    return {
        "is_mute": is_mute,
        "has_left": member.has_left,
        "stopped": member.is_stopped(),
        "has_p2p": has_p2p,
        "messages": [] if is_mute else member.messages,
        "has_queued_messages": not all(entry.is_over for entry in messages),
        "counts": counts | dict.fromkeys(unsure, 0),
        "unsure": unsure if has_answered else list(counts),
        "titles": titles,
        "recent": recent,
    }


def _sorted_out(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The collectives; and the sends and receives, with one entry for each batch of them.

    Up to PyTorch 2.14, NCCL closes a batch with an entry that has the last collective's number.
    Only that entry ever retires.
    """
    collectives, messages, batch = [], [], list[Entry]()
    for entry in entries:
        if entry.name == "coalesced" and (batch or entry.is_p2p):
            messages.append(entry)
            batch = []
        elif entry.is_p2p:
            batch.append(entry)
        else:
            collectives.append(entry)
            messages += batch
            batch = []
    return collectives, messages + batch
