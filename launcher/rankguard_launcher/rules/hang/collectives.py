"""Which rank the others wait for, going by PyTorch's process groups.

Every rank that is seen to wait is cleared, so one that waits for a waiter is not to blame. Of a
rank's `torch` facts, `counts` has the collectives that it has entered in each of its groups, and
`recent` the last of them. If it has not `answered`, its counts are old ones, and can only be low.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard_launcher.model import text
from rankguard_launcher.rules.hang import stacks
from rankguard_launcher.rules.hang.stacks import Facts

Finding = tuple[int | None, str]
_SAME_SIZES = ("all_reduce", "broadcast")  # in others, ranks may pass tensors that differ
# A line with no Python frame beneath it, that waits for a Work, a Future or a store.
_WAITING_LINE = r"\.wait\(|store\w*\.get\("
_UNNAMED = "a call of PyTorch's"


class _Wait(NamedTuple):
    what: str
    group: str | None = None  # of a collective that it is known to be in
    peer: int | None = None  # of a send or a receive


def missing_rank(facts: Facts) -> Finding | None:
    """None if no rank waits in PyTorch."""
    world = _World(facts)
    if not world.waits:
        return None
    stopped = [rank for rank in facts if facts[rank]["running"] and world.is_stopped(rank)]
    if len(stopped) == 1:
        return world.accuse(stopped[0])
    if mismatch := world.mismatch():
        return mismatch
    if not (suspects := stopped or world.suspects()):
        return world.odd_waiter()
    if len(suspects) == 1:
        return world.accuse(suspects[0])
    return None, f"{text.ranks(suspects)} did not arrive {world.awaited_at(suspects)}"


class _World:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._torch = {rank: known["torch"] for rank, known in facts.items() if "torch" in known}
        self._sends = any(torch["has_p2p"] for torch in self._torch.values())
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)  # by group, and then by rank
        self._titles: dict[str, str] = {}
        for rank, torch in self._torch.items():
            self._titles |= torch["titles"]
            for group, count in torch["counts"].items():
                # Gloo's old counts take in sends, and cannot be compared with the new.
                self._counts[group][rank] = count if torch["answered"] or not self._sends else 0
        self._least = {
            group: min((n for r, n in counts.items() if self._torch[r]["answered"]), default=None)
            for group, counts in self._counts.items()
        }
        self._most = {group: max(counts.values()) for group, counts in self._counts.items()}
        self._lines = {stacks.innermost(known.get("gave_up", "")) for known in facts.values()}
        self.waits = {rank: wait for rank in facts if (wait := self._wait_of(rank))}

    def is_stopped(self, rank: int) -> bool:
        known = self._torch.get(rank, self._facts[rank])
        return bool(known["stopped"])

    def suspects(self) -> list[int]:
        """Those that do not wait; and of them, as far as we can tell, those that are waited for."""
        idle = [rank for rank in self._facts if rank not in self.waits]
        peers = {wait.peer for wait in self.waits.values()}
        vague = sum((wait.group, wait.peer) == (None, None) for wait in self.waits.values())
        awaited = [rank for rank in idle if rank in peers or self._missing_in(rank)]
        # A rank may be waiting for a send, which we cannot always see.
        if (vague and not awaited) or (awaited and self._sends):
            # Several that wait for we know not whom may wait for each other, and not for the dead.
            may_be = (r for r in idle if self._facts[r]["running"] or vague == 1 or r in awaited)
            awaited = list(may_be)
        return [rank for rank in awaited if self._facts[rank]["running"]] or awaited

    def accuse(self, rank: int) -> Finding:
        known, state = self._facts[rank], ""
        if not known["running"]:
            state = "has exited, and "
        elif self.is_stopped(rank):
            state = "is stopped, and "
        elif "\n\ndata loader" in known.get("stack", ""):
            state = "waits for its data loader, and "
        elif rank in self._torch and self._torch[rank]["is_mute"]:
            state = "holds the GIL, and "
        return rank, f"rank {rank} {state}did not arrive {self.awaited_at([rank])}"

    def awaited_at(self, absent: list[int]) -> str:
        """Where those wait that wait for these ranks themselves, and for no others."""
        groups = {group for rank in absent for group in self._missing_in(rank)}
        others = self._facts.keys() - absent
        groups = groups - {group for rank in others for group in self._missing_in(rank)} or groups
        waits = {rank: wait for rank, wait in self.waits.items() if rank not in absent}
        waits = {r: w for r, w in waits.items() if w.group in groups or w.peer in absent} or waits
        if not waits:
            return "where it was expected"
        what, ranks = _by_size({rank: wait.what for rank, wait in waits.items()})[-1]
        return f"at {what}, where {text.ranks(ranks)} waited"

    def mismatch(self) -> Finding | None:
        """A collective, still open or the very last, in which ranks have made different calls."""
        calls: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
        open_from = dict(self._most)
        for rank, torch in self._torch.items():
            for group, recent in torch["recent"].items():
                for number, name, sizes, is_over in recent:
                    calls[group, number][rank] = (
                        f"{name} of {sizes}" * (name in _SAME_SIZES) or name
                    )
                    open_from[group] = min(
                        open_from[group], open_from[group] if is_over else number
                    )
        for (group, number), by_rank in sorted(calls.items()):
            if number >= open_from[group] - 1 and len(kinds := _by_size(by_rank)) > 1:
                said = [f"{text.ranks(ranks)} called {call}" for call, ranks in kinds[:3]]
                why = f"{' where '.join(said)}, as collective {number} of {self._titles[group]}"
                return _lone(kinds), why
        return None

    def odd_waiter(self) -> Finding:
        """All wait, so they wait for each other."""
        kinds = _by_size({rank: wait.what for rank, wait in self.waits.items()})
        said = [f"{text.ranks(ranks)} waited in {what}" for what, ranks in kinds[:3]]
        rank = _lone(kinds)
        is_clear = rank is not None and self.waits[rank].group and self._missing_in(rank)
        return rank if is_clear else None, " while ".join(said)

    def _missing_in(self, rank: int) -> list[str]:
        """The groups in which others are further, or may be."""
        torch = self._torch.get(rank)
        if not torch:
            return list(self._counts)
        if not torch["answered"]:
            return list(torch["counts"])
        return [group for group, count in torch["counts"].items() if count < self._most[group]]

    def _wait_of(self, rank: int) -> _Wait | None:
        known, torch = self._facts[rank], self._torch.get(rank)
        if torch and (wait := self._wait_in_group(rank, torch)):
            return wait
        if trace := known.get("gave_up"):
            return _Wait(stacks.torch_call(trace.replace("\n\n", "\n")) or _UNNAMED)
        if not known["running"]:
            return None
        if call := stacks.torch_call(known.get("stack", "")):
            return _Wait(call, peer=torch and torch.get("peer"))
        if re.search(_WAITING_LINE, known.get("line", "")):
            return _Wait(_UNNAMED)
        line = stacks.innermost(stacks.main(known.get("stack", "")))
        is_at_the_same = line and line in self._lines and not (torch and self._missing_in(rank))
        return _Wait(_UNNAMED) if is_at_the_same else None

    def _wait_in_group(self, rank: int, torch: Mapping[str, Any]) -> _Wait | None:
        for group in torch["counts"]:
            count, least = self._counts[group][rank], self._least[group]
            recent = torch["recent"].get(group, ())
            is_ahead = least is not None and count > least
            is_open = count == self._most[group] and not all(is_over for *_, is_over in recent)
            if is_ahead or is_open:
                first = (least or 0) + 1 if is_ahead else count
                names = (name for number, name, *_ in recent if number >= first)
                name = next(names, stacks.torch_call(self._facts[rank].get("stack", "")))
                return _Wait(f"{name or 'collective'} #{first} of {self._titles[group]}", group)
        return None


def _by_size(by_rank: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    """The ranks for each value, the rarest first."""
    groups = defaultdict(list)
    for rank, value in by_rank.items():
        groups[value].append(rank)
    return sorted(groups.items(), key=lambda pair: len(pair[1]))


def _lone(kinds: list[tuple[str, list[int]]]) -> int | None:
    """The one rank that differs from all the others, of which there are several."""
    sizes = [len(ranks) for _, ranks in kinds]
    return kinds[0][1][0] if len(sizes) == 2 and sizes[0] == 1 < sizes[1] else None
