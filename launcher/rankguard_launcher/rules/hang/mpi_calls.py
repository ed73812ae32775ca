"""Who waits for whom in MPI, from what --trace-mpi has kept.

Of a call that waits for several operations, MPI does not say which are unfinished. But each rank
tallies the messages that it has sent and asked for, and a receive is surely unfinished if its peer
has sent fewer. A tally is for one peer and one class of tags.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rankguard_launcher.rules.hang.graph import NOBODY, Graph, Ranks, Wait
from rankguard_launcher.rules.hang.meetings import Group
from rankguard_launcher.rules.hang.processes import FINALIZE
from rankguard_launcher.rules.hang.stacks import Facts

ANY, _TAG_CLASSES = -1, 64
_SENDS, _RECEIVES, _JOINS = "sends", "receives", "joins"


class _Operation(NamedTuple):
    role: str
    call: str
    comm: int
    peer: int  # by its rank in that communicator
    tag: int  # for a collective, its number


def add_waits(graph: Graph, facts: Facts) -> None:
    traces = {rank: known["mpi"] for rank, known in facts.items() if "mpi" in known}
    living = {rank: trace for rank, trace in traces.items() if facts[rank]["running"]}
    graph.unseen |= {rank for rank, trace in living.items() if trace["is_active"]}
    if not traces or graph.unseen:  # ranks still move, so what each waits for may be past
        graph.unseen |= living.keys()
        return
    world = _World(traces)
    for group in world.groups.values():
        last = max(group.entered.values())
        absent = group.behind(last)
        is_alone = len(group.entered) - len(absent) == 1 < len(absent)
        if is_alone and all(traces[rank]["call"] == FINALIZE for rank in absent):
            group.calls[last] |= dict.fromkeys(absent, FINALIZE)  # as after `if (rank == 0)`
        group.add_mismatch(graph, 0)
    for rank, trace in living.items():
        if trace["call"] and trace["call"] != FINALIZE:
            graph.add(rank, world.wait_of(rank))
        elif trace["polls"] and not trace["call"]:
            graph.add(rank, Wait("MPI, which it polls or calls from another thread"))
    # A message with the wrong tag may be its sender's fault, or its receiver's.
    for sender, receiver in world.disputes:
        if traces[sender]["call"] == FINALIZE:
            graph.add(sender, Wait(FINALIZE, frozenset([receiver]), is_meeting=True))


class _World:
    def __init__(self, traces: Mapping[int, Any]) -> None:
        self._traces = traces
        self.groups: dict[int, Group] = {}
        self.disputes: list[tuple[int, int]] = []
        self._members: dict[int, dict[int, int]] = defaultdict(dict)  # by their ranks in it
        self._places: dict[tuple[int, int], int] = {}  # of each rank in each communicator
        self._sizes: dict[int, int] = {}
        # By rank, role, communicator and peer: the count and the last tag of each class.
        self._tallies: dict[Any, dict[int, tuple[int, int]]] = defaultdict(dict)
        for rank, trace in traces.items():
            for id, place, size, made_by, entered, recent in trace["comms"]:
                title = f"a communicator from {made_by}" if made_by else "MPI_COMM_WORLD"
                group = self.groups.setdefault(id, Group(title))
                group.entered[rank] = entered
                self._members[id][place] = rank
                self._places[id, rank] = place
                self._sizes[id] = size
                for number, call, root in recent:
                    group.calls[number][rank] = call + f" with root {root}" * (root != ANY)
            for role, comm, peer, last_tag, count in trace["tallies"] or ():
                self._tallies[rank, role, comm, peer][_class(last_tag)] = count, last_tag
        self._everyone = {id: frozenset(group.entered) for id, group in self.groups.items()}

    def wait_of(self, rank: int) -> Wait:
        trace = self._traces[rank]
        call, operations = trace["call"], [_Operation(*one) for one in trace["operations"]]
        known = [one for one in operations if self._is_known(one)]
        if len(operations) == len(known) == 1:
            return self._wait_for(rank, call, known[0])
        if not trace["waits_for_any"]:
            # A small message leaves with no receive, so a send is the weakest evidence.
            for operation in sorted(known, key=lambda one: one.role == _SENDS):
                if self._is_unfinished(rank, operation):
                    return self._wait_for(rank, call, operation)
        if not known or len(known) < len(operations):
            return Wait(call)
        waits = [self._wait_for(rank, call, one) for one in known]
        peers = NOBODY.union(*(wait.on or wait.may_be or NOBODY for wait in waits))
        return Wait(call, peers if len(peers) == 1 else NOBODY, peers)

    def _is_known(self, operation: _Operation) -> bool:
        members = self._members.get(operation.comm, {})
        is_whole = len(members) == self._sizes.get(operation.comm)
        return operation.role != "unknown" and is_whole and operation.peer < len(members)

    def _wait_for(self, rank: int, call: str, operation: _Operation) -> Wait:
        role, first_call, comm, peer, tag = operation
        group, call = self.groups[comm], call if call == first_call else f"{call} for {first_call}"
        if role == _JOINS:
            return group.wait_at(tag, call)
        whom = "any rank" if peer == ANY else f"rank {self._members[comm][peer]}"
        what = f"{call} {'to' if role == _SENDS else 'from'} {whom}"
        what += " with any tag" if tag == ANY else f" with tag {tag}"
        what += f" in {group.title}" * (group.title != "MPI_COMM_WORLD")
        on: Ranks = NOBODY if peer == ANY else frozenset([self._members[comm][peer]])
        unread = self._unread(rank, comm, on or self._everyone[comm]) if role == _RECEIVES else ()
        if not (found := next(iter(unread), None)):
            return Wait(what, on, self._everyone[comm])
        sender, other_tag = found
        self.disputes.append((sender, rank))
        # That message may only be early, so it does not say whom a receive from any rank awaits.
        return Wait(what, on, self._everyone[comm], note=f"rank {sender} sent tag {other_tag}")

    def _is_unfinished(self, rank: int, operation: _Operation) -> bool:
        role, _, comm, peer, tag = operation
        if role == _JOINS:
            return bool(self.groups[comm].behind(tag))
        if ANY in (peer, tag):
            return False
        other = self._members[comm][peer]
        if not self._have_counted(rank, other):
            return False
        if role == _SENDS:
            return self._surplus(rank, other, comm, _class(tag)) > 0
        sent = self._count(other, _SENDS, comm, self._places[comm, rank], _class(tag))
        return self._count(rank, _RECEIVES, comm, peer, _class(tag)) > sent

    def _unread(self, rank: int, comm: int, senders: Ranks) -> Iterator[tuple[int, int]]:
        """Each sender and tag of a message for which the rank has surely not asked."""
        for sender in sorted(senders):
            sent = self._tallies.get((sender, _SENDS, comm, self._places[comm, rank]), {})
            for tags, (_, last_tag) in sent.items() if self._have_counted(rank, sender) else ():
                if self._surplus(sender, rank, comm, tags) > 0:
                    yield sender, last_tag

    def _surplus(self, sender: int, receiver: int, comm: int, tags: int) -> int:
        """The messages of that class, less every receive that could have taken one."""
        sources, classes = (self._places[comm, sender], ANY), (tags, ANY)
        asked = sum(self._count(receiver, _RECEIVES, comm, s, c) for s in sources for c in classes)
        return self._count(sender, _SENDS, comm, self._places[comm, receiver], tags) - asked

    def _count(self, rank: int, role: str, comm: int, peer: int, tags: int) -> int:
        return self._tallies.get((rank, role, comm, peer), {}).get(tags, (0, 0))[0]

    def _have_counted(self, *ranks: int) -> bool:
        return all(self._traces[rank]["tallies"] is not None for rank in ranks)


def _class(tag: int) -> int:
    return ANY if tag == ANY else tag % _TAG_CLASSES
