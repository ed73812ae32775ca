"""From the ranks' answers to a survey, to the words that explain a hang."""

from collections import defaultdict
from typing import Any

from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Diagnosed
from rankguard_launcher.rules.hang import collectives, mpi_calls, processes, stacks
from rankguard_launcher.rules.hang.graph import Finding, Graph, Wait, read
from rankguard_launcher.rules.hang.stacks import Facts

# The most precise come first.
_SOURCES = (
    collectives.add_waits,
    mpi_calls.add_waits,
    processes.add_waits_in_mpi,
    processes.add_batches,
    processes.add_states,
    processes.add_heartbeats,
)
_LONGEST_DETAIL = 50  # lines; past this, other threads are left out
_MOST_NAMED, _MOST_RECORDED, _LINES_FOR_ALL = 6, 50, 48
_TRACE_HINT = "To see whom each rank waits for in MPI, run the job with --trace-mpi."


def graph_of(facts: Facts) -> Graph:
    graph = Graph(facts)
    for add in _SOURCES:
        add(graph, facts)
    return graph


def diagnose(facts: Facts) -> Diagnosed:
    """Name the rank that the others wait for, or their cycle, or nobody."""
    if any("inner" in known for known in facts.values()):
        facts = {one["rank"]: one for known in facts.values() for one in known.get("inner", ())}
    graph, running = graph_of(facts), {r: known for r, known in facts.items() if known["running"]}
    finding = read(graph)
    if len(running) == 1 and not (graph.waits or graph.faults):
        finding = Finding(min(running))
    is_untraced = any(stacks.mpi_call(known) and "mpi" not in known for known in facts.values())
    found = Diagnosed(finding.culprit, "", "", cycle=finding.cycle, waits=_for_record(graph))
    found = found.replace(hint=_TRACE_HINT * is_untraced)
    if (rank := finding.culprit) is not None:
        known = facts[rank]
        parts = _brief(known.get("stack", "")), known.get("unseen_lines")
        why = _accusation(graph, rank) if len(facts) > 1 else ""
        found = found.replace(why=why, detail="\n\n".join(filter(None, parts)))
        return found.replace(host=known.get("host"), has_left=rank in graph.left)
    if finding.cycle:
        members = [([rank], facts[rank].get("stack", "")) for rank in finding.cycle]
        return found.replace(why=_deadlock(graph, finding.cycle), detail=_stacks(members))
    why, groups = _doubt(graph, finding.suspects), stacks.grouped(running)
    if groups:
        why = (
            f"{why}, and rankguard cannot tell which rank is at fault"
            if why
            else "rankguard cannot tell which rank is at fault"
        )
    return found.replace(why=why, detail=_stacks(groups))


def _accusation(graph: Graph, rank: int) -> str:
    raised = f"raised {graph.raised[rank]}" if rank in graph.raised else ""
    fault, state = graph.faults.get(rank, ""), graph.states.get(rank, "")
    if fault.startswith("called") or not graph.waits:  # that says it all
        return f"rank {rank} {_and(raised, fault)}" if fault else ""
    if not fault and rank in graph.waits:
        return f"rank {rank} {raised}, and waits in {graph.waits[rank].what}"
    if not (waiters := _waiting_for(graph, [rank])):
        return f"rank {rank} {_and(raised, fault)}"
    wait, ranks = waiters
    if not wait.what:
        return f"rank {rank} {_and(raised, fault or state)}"
    if wait.is_meeting and (wait.on or not wait.what.startswith("MPI")):
        return f"rank {rank} {_and(raised, fault or state, _absence(wait, ranks))}"
    own = _and(raised, fault or state) or "waits for nobody"
    return f"rank {rank} {own}, and {_place(wait, ranks)}"


def _doubt(graph: Graph, suspects: list[int]) -> str:
    waiters = _waiting_for(graph, suspects) if suspects else None
    if waiters and waiters[0].is_meeting and not {*suspects} & (graph.unseen | graph.left):
        return f"{text.ranks(suspects)} {_absence(*waiters)}"
    places = [_place(wait, ranks) for wait, ranks in _by_place(graph.waits) if wait.what]
    states = defaultdict(list)
    for rank in sorted(graph.left & graph.states.keys() - graph.waits.keys()):
        states[graph.states[rank]].append(rank)
    others = [f"{text.ranks(ranks)} {_verb(state, ranks)}" for state, ranks in states.items()]
    return "; ".join([*places[:_MOST_NAMED], *others]) if places else ""


def _deadlock(graph: Graph, cycle: list[int]) -> str:
    steps = []
    for rank, awaited in list(zip(cycle, [*cycle[1:], cycle[0]], strict=True))[:_MOST_NAMED]:
        wait = graph.waits[rank]
        steps.append(_place(wait, [rank], f" for rank {awaited}" * wait.is_meeting))
    more = [f"and so on, over {len(cycle)} ranks"] * (len(cycle) > _MOST_NAMED)
    return f"deadlock: {'; '.join(steps + more)}"


def _waiting_for(graph: Graph, absent: list[int]) -> tuple[Wait, list[int]] | None:
    """The place where most ranks wait for these alone; or for these and others; or at all."""
    waits, them = {r: w for r, w in graph.waits.items() if r not in absent}, frozenset(absent)
    only = {rank: wait for rank, wait in waits.items() if wait.on and wait.on <= them}
    also = {rank: wait for rank, wait in waits.items() if wait.on & them}
    vague = {rank: wait for rank, wait in waits.items() if not wait.on}
    places = _by_place(only or also or vague or waits)
    return places[-1] if places else None


def _by_place(waits: dict[int, Wait]) -> list[tuple[Wait, list[int]]]:
    """The rarest first."""
    groups = defaultdict(list)
    for rank, wait in sorted(waits.items()):
        groups[wait.what, wait.note].append(rank)
    return [(waits[ranks[0]], ranks) for ranks in sorted(groups.values(), key=len)]


def _absence(wait: Wait, ranks: list[int]) -> str:
    return f"did not arrive at {wait.what}, where {text.ranks(ranks)} waited"


def _place(wait: Wait, ranks: list[int], for_whom: str = "") -> str:
    place = f"{text.ranks(ranks)} {_verb('waits', ranks)} in {wait.what}{for_whom}"
    return f"{place}; {wait.note}" if wait.note else place


def _verb(words: str, ranks: list[int]) -> str:
    verb, space, rest = words.partition(" ")
    plural = {"waits": "wait", "is": "are", "has": "have"}.get(verb, verb)
    return words if len(ranks) == 1 else plural + space + rest


def _and(*clauses: str) -> str:
    return ", and ".join(filter(None, clauses))


def _for_record(graph: Graph) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for rank, wait in graph.waits.items():
        if wait.what:
            groups[wait.what, wait.on].append(rank)
    return [
        {"ranks": text.ranges(ranks), "in": what, "for": text.ranges(on) or None}
        for (what, on), ranks in list(groups.items())[:_MOST_RECORDED]
    ]


def _stacks(groups: list[tuple[list[int], str]]) -> str:
    """Each group's innermost frames."""
    groups = [group for group in groups if group[1]]
    if len(groups) == 1:
        return f"{text.ranks(groups[0][0])}, {_brief(groups[0][1])}"
    shown, parts = groups[:_MOST_NAMED], []
    for ranks, stack in shown:
        title, *frames = stacks.main(stack).split("\n")
        cut = max(len(frames) - _LINES_FOR_ALL // len(shown) + 2, 0)
        parts += [f"{text.ranks(ranks)}, {title}", *["  ..."] * bool(cut), *frames[cut:]]
        parts += [f"  while handling {raised}"] if (raised := stacks.handled(stack)) else []
    if more := len(groups) - len(shown):
        parts.append(f"and {more} more; the record names a file with every stack")
    return "\n".join(parts)


def _brief(stack: str) -> str:
    if stack.count("\n") < _LONGEST_DETAIL:
        return stack
    return "\n\n".join(part for part in stack.split("\n\n") if not part.startswith("another"))
