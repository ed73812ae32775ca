"""Who waits for whom in PyTorch: in a collective, a send, a receive or a store.

Of a rank's `torch` facts, `counts` has the collectives that it has entered in each of its groups,
and `recent` the last of them. Its counts in the groups that are `unsure` can only be too low.
`messages` are the sends and receives that it may be waiting for.
"""

import re
from collections.abc import Mapping
from typing import Any

from rankguard_launcher.model.symptoms import is_of_a_process_group, is_timeout
from rankguard_launcher.rules.hang import stacks
from rankguard_launcher.rules.hang.graph import NOBODY, Graph, Ranks, Wait
from rankguard_launcher.rules.hang.meetings import Group
from rankguard_launcher.rules.hang.stacks import Facts

_SAME_SIZES = ("all_reduce", "broadcast")  # in others, ranks may pass tensors that differ
# A line with no Python frame beneath it, that waits for a Work, a Future or a store.
_WAITING_LINE = r"\.wait\(|store\w*\.get\("
_UNNAMED = "a call of PyTorch's"
_Torch = Mapping[str, Any]


def add_waits(graph: Graph, facts: Facts) -> None:
    torches = {rank: known["torch"] for rank, known in facts.items() if "torch" in known}
    groups, least, open_from = _groups(torches)
    for name, group in groups.items():
        group.add_mismatch(graph, open_from[name] - 1)
    most = {name: max(group.entered.values()) for name, group in groups.items()}
    strangers = frozenset(graph.ranks - torches.keys())  # which may be in any group
    leavers = _leavers(facts)
    timed_out_at = {stacks.innermost(known.get("gave_up", "")) for known in facts.values()}
    for rank, known in facts.items():
        torch, call = torches.get(rank), _call_of(known)
        if torch and call and torch["messages"]:
            graph.add(rank, _wait_for_messages(torch["messages"]))
        for name in torch["counts"] if torch else ():
            if number := _waits_from(torches[rank], name, least.get(name)):
                calls = (
                    one[1] for one in torches[rank]["recent"].get(name, ()) if one[0] >= number
                )
                what = next(calls, call if call not in ("", _UNNAMED) else "collective")
                graph.add(rank, groups[name].wait_at(number, what, strangers))
        if call or (torch and torch["has_queued_messages"]):
            on = leavers if known.get("gave_up") else NOBODY
            graph.add(rank, Wait(call or "a send or a receive", on, is_meeting=bool(call)))
        line = stacks.innermost(stacks.main(known.get("stack", "")))
        is_behind = torch and any(count < most[name] for name, count in torch["counts"].items())
        if line and line in timed_out_at and known["running"] and not is_behind:
            graph.add(rank, Wait(_UNNAMED, is_meeting=True))
    for rank, torch in torches.items():
        if torch["has_p2p"]:
            graph.may_wait.add(rank)
        if torch["has_left"] and rank not in graph.waits:
            graph.left.add(rank)
            graph.states[rank] = "has left its process group"


def _groups(
    torches: Mapping[int, _Torch],
) -> tuple[dict[str, Group], dict[str, int], dict[str, int]]:
    """With each one's lowest count that is sure, and its first collective that may be open."""
    groups: dict[str, Group] = {}
    least: dict[str, int] = {}
    opened: dict[str, list[int]] = {}
    for rank, torch in torches.items():
        for name, count in torch["counts"].items():
            group = groups.setdefault(name, Group(torch["titles"][name]))
            group.title = max(group.title, torch["titles"][name], key=len)
            group.entered[rank] = count
            if name not in torch["unsure"]:
                least[name] = min(least.get(name, count), count)
            for number, call, sizes, is_over in torch["recent"].get(name, ()):
                group.calls[number][rank] = f"{call} of {sizes}" if call in _SAME_SIZES else call
                opened.setdefault(name, []).extend([] if is_over else [number])
    first_open = {n: min([max(g.entered.values()), *opened.get(n, ())]) for n, g in groups.items()}
    return groups, least, first_open


def _leavers(facts: Facts) -> Ranks:
    """A connection closes when its peer leaves. Unless a rank has timed out, these left first."""
    if any(is_timeout(known.get("gave_up", "")) for known in facts.values()):
        return NOBODY
    gone = (r for r, known in facts.items() if "torch" in known and known["torch"]["has_left"])
    return frozenset(rank for rank in gone if not facts[rank].get("gave_up"))


def _waits_from(torch: _Torch, group: str, least: int | None) -> int:
    """The first collective that the rank has entered, and that is unfinished. Or else 0.

    On a GPU, a rank may have queued many more behind that one.
    """
    numbers = [number for number, *_, is_over in torch["recent"].get(group, ()) if not is_over]
    if least is not None and torch["counts"][group] > least:
        numbers.append(least + 1)
    return min(numbers, default=0)


def _call_of(known: Mapping[str, Any]) -> str:
    """The one in which the rank's main thread waits, or has given up waiting."""
    if is_of_a_process_group(trace := known.get("gave_up", "")):
        return stacks.torch_call(trace.replace("\n\n", "\n")) or _UNNAMED
    if not known["running"]:
        return ""
    is_waiting = re.search(_WAITING_LINE, known.get("line", ""))
    return stacks.torch_call(known.get("stack", "")) or (_UNNAMED if is_waiting else "")


def _wait_for_messages(messages: list[Any]) -> Wait:
    peers = {peer for _, peer, _ in messages}
    if len(peers) > 1:
        return Wait("a send or a receive", may_be=None if None in peers else frozenset(peers))
    call, peer, tag = messages[0]
    whom = f"{'to' if call == 'send' else 'from'} {'any rank' if peer is None else f'rank {peer}'}"
    what = f"{call} {whom}{f' with tag {tag}' * bool(tag)}"
    return Wait(what, NOBODY if peer is None else frozenset(peers))
