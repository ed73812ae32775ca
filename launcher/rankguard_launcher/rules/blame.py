"""Which rank is at fault, when all are stuck."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Diagnosed

Facts = Mapping[int, Mapping[str, Any]]  # each rank's answer to a survey


def group_stacks(facts: Facts) -> list[tuple[list[int], str]]:
    """Equal stacks together, the rarest first. Ranks are compared by their main threads."""
    groups = defaultdict(list)
    for rank in sorted(facts):
        if facts[rank].get("stack"):
            groups[facts[rank]["stack"].partition("\n\n")[0]].append(rank)
    return [(ranks, facts[ranks[0]]["stack"]) for ranks in sorted(groups.values(), key=len)]


def diagnose_stall(facts: Facts) -> Diagnosed:
    """Name the rank that the others wait for, or nobody.

    The oldest heartbeat is no evidence: it is as often that of a rank that was quick.
    """
    facts = {rank: known for rank, known in facts.items() if known["running"]}
    groups = group_stacks(facts)
    fewest = min((known["beats"] for known in facts.values()), default=0)
    clues = {
        "is stopped": [rank for rank in facts if facts[rank]["stopped"]],
        "has the fewest heartbeats": [rank for rank in facts if facts[rank]["beats"] == fewest],
        "has the one odd stack": (
            groups[0][0] if len(groups) == 2 and len(groups[1][0]) > 1 else []
        ),
    }
    for why, ranks in clues.items():
        if len(ranks) == 1:
            (rank,) = ranks
            reason = f"rank {rank} {why}" if len(facts) > 1 else ""
            return Diagnosed(rank, reason, facts[rank].get("stack", ""))
    if not groups:
        return Diagnosed(None, "", "")
    return Diagnosed(None, "no rank stands out", f"{text.ranks(groups[0][0])}, {groups[0][1]}")
