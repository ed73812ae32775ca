"""Collectives, whichever library has them: who has yet to come, and who has made another call."""

from collections import defaultdict

from rankguard_launcher.model import text
from rankguard_launcher.rules.hang.graph import NOBODY, Graph, Ranks, Wait


class Group:
    """A process group, or a communicator."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.entered: dict[int, int] = {}  # by each member, how many collectives
        self.calls: dict[int, dict[int, str]] = defaultdict(dict)  # by number, and then by rank
        self._behind: dict[int, Ranks] = {}

    def behind(self, number: int) -> Ranks:
        """Those that have not come to that collective."""
        if number not in self._behind:
            self._behind[number] = frozenset(r for r, n in self.entered.items() if n < number)
        return self._behind[number]

    def wait_at(self, number: int, call: str, may_be: Ranks | None = NOBODY) -> Wait:
        return Wait(f"{call} #{number} of {self.title}", self.behind(number), may_be, True)

    def add_mismatch(self, graph: Graph, since: int) -> None:
        """Of the first collective from that one on, in which ranks have made different calls."""
        for number, by_rank in sorted(self.calls.items()):
            kinds = defaultdict(list)
            for rank, call in by_rank.items():
                kinds[call].append(rank)
            if number >= since and len(kinds) > 1:
                self._blame(graph, number, sorted(kinds.items(), key=lambda kind: len(kind[1])))
                return

    def _blame(self, graph: Graph, number: int, kinds: list[tuple[str, list[int]]]) -> None:
        """One rank that differs from several is at fault. Otherwise they wait for each other."""
        (odd_call, odd), (usual_call, usual) = kinds[:2]
        if len(kinds) == 2 and len(odd) == 1 < len(usual):
            others = f"{text.ranks(usual)} called {usual_call}"
            graph.faults[odd[0]] = (
                f"called {odd_call} where {others}, as collective {number} of {self.title}"
            )
        for call, ranks in kinds:
            rest = frozenset(self.calls[number]) - {*ranks}
            for rank in ranks:
                graph.add(rank, Wait(f"{call} #{number} of {self.title}", rest, is_meeting=True))
