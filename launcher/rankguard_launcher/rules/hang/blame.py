"""Which rank is at fault, when all are stuck. In doubt it is nobody."""

from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Diagnosed
from rankguard_launcher.rules.hang import collectives, stacks
from rankguard_launcher.rules.hang.stacks import Facts

_LONGEST_DETAIL = 50  # lines; past this, only the main thread and data loaders are shown


def diagnose(facts: Facts) -> Diagnosed:
    """Name the rank that the others wait for, or nobody."""
    if any("inner" in known for known in facts.values()):
        facts = {one["rank"]: one for known in facts.values() for one in known.get("inner", ())}
    running = {rank: known for rank, known in facts.items() if known["running"]}
    rank, why = collectives.missing_rank(facts) or _odd_one_out(running)
    if rank is not None:
        known = facts[rank]
        parts = _brief(known.get("stack", "")), known.get("unseen_lines")
        return Diagnosed(rank, why, "\n\n".join(filter(None, parts)), known.get("host"))
    if not (groups := stacks.grouped(running)):
        return Diagnosed(None, why, "")
    why = f"{why}, and no rank stands out" if why else "no rank stands out"
    return Diagnosed(None, why, f"{text.ranks(groups[0][0])}, {_brief(groups[0][1])}")


def _odd_one_out(facts: Facts) -> tuple[int | None, str]:
    """The oldest heartbeat is no evidence: it is as often that of a rank that was quick."""
    calls = {rank: stacks.mpi_call(known) for rank, known in facts.items()}
    in_mpi = " or ".join(sorted(set(calls.values()) - {""}))
    fewest = min((known["beats"] for known in facts.values()), default=0)
    clues = {
        "is stopped": [rank for rank in facts if facts[rank]["stopped"]],
        "has the fewest heartbeats": [rank for rank in facts if facts[rank]["beats"] == fewest],
    }
    groups = stacks.grouped(facts)
    # A stack that could not be read differs from the others for no fault of the rank's.
    # And a rank that could not be looked at may be waiting in MPI.
    all_were_seen = all(known.get("in_mpi", False) is not None for known in facts.values())
    if all_were_seen and len({stacks.has_frames(stack) for _, stack in groups}) == 1:
        outside = [rank for rank in facts if in_mpi and not calls[rank]]
        clues[f"is outside MPI, and the others wait in {in_mpi}"] = outside
        if len(groups) == 2 and len(groups[1][0]) > 1 and not outside:
            clues["has the one odd stack"] = groups[0][0]
    for why, ranks in clues.items():
        if len(ranks) == 1:
            return ranks[0], f"rank {ranks[0]} {why}" if len(facts) > 1 else ""
    return None, ""


def _brief(stack: str) -> str:
    if stack.count("\n") < _LONGEST_DETAIL:
        return stack
    return "\n\n".join(part for part in stack.split("\n\n") if not part.startswith("another"))
