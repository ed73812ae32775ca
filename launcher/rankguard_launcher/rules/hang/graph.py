"""Who waits for whom. Every source of evidence adds to one Graph, and `read` draws the conclusion.

The culprit is the rank that is waited for, and waits for nobody. A cycle is a deadlock.

Only a wait that is sure of its ranks can be part of a cycle. A source that is in doubt must leave
`on` empty. Such a wait shows that the waiting rank is not at fault, and it blames no other rank.
"""

import graphlib
from collections.abc import Iterable
from typing import Any, NamedTuple

Ranks = frozenset[int]
NOBODY: Ranks = frozenset()


class Wait(NamedTuple):
    what: str  # such as "all_reduce #6 of the default group", or "MPI_Recv from rank 2 with tag 0"
    on: Ranks = NOBODY  # it cannot go on until each of these has
    may_be: Ranks | None = None  # if `on` is empty: it waits for one of these, or for anybody
    is_meeting: bool = False  # a place to which ranks come, as a collective is
    note: str = ""  # more evidence, such as "rank 2 sent tag 9"


class Graph:
    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = frozenset(ranks)
        self.waits: dict[int, Wait] = {}
        self.states: dict[int, str] = {}  # of ranks that do not wait, such as "holds the GIL"
        self.faults: dict[int, str] = {}  # proof that a rank is at fault, such as "is stopped"
        self.raised: dict[int, str] = {}  # the exception that a rank is handling
        self.places: dict[int, str] = {}  # its main thread's stack
        self.left: set[int] = set()  # they have done all that they ever will for the others
        self.unseen: set[int] = set()  # we could not tell whether they wait
        self.may_wait: set[int] = set()  # they do not seem to, but could in a way that is hidden

    def add(self, rank: int, wait: Wait) -> None:
        """Sources come in the order of their precision, so a rank's first wait stands."""
        self.waits.setdefault(rank, wait)


class Finding(NamedTuple):
    culprit: int | None = None
    suspects: list[int] = []  # noqa: RUF012 (it is never changed)
    cycle: list[int] = []  # noqa: RUF012 (each waits for the next, and the last for the first)


def read(graph: Graph) -> Finding:
    if graph.faults:
        return _one_of(graph, set(graph.faults))
    cycle, suspects = _cycle(graph), _suspects(graph)
    if suspects and not cycle:
        return _one_of(graph, suspects)
    # An exception alone proves nothing, since a program may do its work in an `except` block.
    raised = graph.raised.keys() & (cycle or graph.waits)
    others = {graph.places.get(rank) for rank in graph.waits.keys() - raised}
    is_awaited = cycle or len(others) <= 1  # ranks in several places may wait for each other
    if len(raised) == 1 and is_awaited and not (suspects - graph.left or graph.unseen):
        return Finding(min(raised))
    return Finding(cycle=cycle)


def _one_of(graph: Graph, suspects: set[int]) -> Finding:
    is_clear = len(suspects) == 1 and not (suspects & graph.unseen) - graph.faults.keys()
    return Finding(min(suspects)) if is_clear else Finding(suspects=sorted(suspects))


def _suspects(graph: Graph) -> set[int]:
    """Those that are waited for, and wait for nobody. One that has left comes after the living."""
    idle, waits = set(graph.ranks - graph.waits.keys()), graph.waits.values()
    awaited = idle & set().union(*{wait.on for wait in waits})
    if awaited & graph.may_wait:
        awaited |= idle - graph.left
    elif not awaited - graph.left:
        candidates = {graph.ranks if w.may_be is None else w.may_be for w in waits if not w.on}
        possible = idle & set().union(*candidates)
        # Ranks that wait in several places may wait for each other, and not for one that has left.
        are_together = len(waits) == 1 or all(w.is_meeting and not w.on for w in waits)
        are_together &= len({wait.what for wait in waits}) == 1
        awaited |= possible if are_together else possible - graph.left
    return awaited - graph.left or awaited


def _cycle(graph: Graph) -> list[int]:
    """Many ranks wait for the same set of ranks, so each set is a node too."""
    edges: dict[Any, Iterable[Any]] = {}
    for rank, wait in sorted(graph.waits.items()):
        if wait.on:
            edges[rank] = [wait.on]
            if wait.on not in edges:
                edges[wait.on] = sorted(wait.on)
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        cycle = [node for node in reversed(error.args[1][1:]) if isinstance(node, int)]
        first = cycle.index(min(cycle))
        return cycle[first:] + cycle[:first]
    return []
