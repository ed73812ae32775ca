"""What can be seen of a rank from outside: its state, its stack, and where its threads spin."""

import re

from rankguard_launcher.model.symptoms import is_caused_by_peer, is_timeout
from rankguard_launcher.rules.hang import stacks
from rankguard_launcher.rules.hang.graph import Graph, Wait
from rankguard_launcher.rules.hang.stacks import Facts

FINALIZE = "MPI_Finalize"
_COLLECTIVE = r"(?i)mpi_(barrier|bcast|all|reduce|gather|scatter|scan|exscan|comm_|init)"


def add_waits_in_mpi(graph: Graph, facts: Facts) -> None:
    """Without --trace-mpi, we see that a rank waits and not for whom."""
    calls = {rank: stacks.mpi_call(known) for rank, known in facts.items() if known["running"]}
    is_starting = not all(known.get("uses_mpi", True) for known in facts.values())
    finalizing = set()
    for rank, call in calls.items():
        known = facts[rank]
        if known.get("at_barrier") and is_starting:
            graph.add(rank, Wait("MPI_Init", is_meeting=True))
        elif known.get("at_barrier") or FINALIZE in (call, known.get("mpi", {}).get("call")):
            finalizing.add(rank)
        elif call:
            graph.add(rank, Wait(call, is_meeting=bool(re.match(_COLLECTIVE, call))))
        elif known.get("in_mpi", False) is None and rank not in graph.waits and "mpi" not in known:
            graph.unseen.add(rank)
    do_others_wait = any(wait.what.upper().startswith("MPI") for wait in graph.waits.values())
    if do_others_wait or finalizing:
        graph.states = dict.fromkeys(calls, "is outside MPI") | graph.states
    for rank in finalizing:
        if do_others_wait:
            graph.left.add(rank)
            graph.states[rank] = f"is in {FINALIZE}"
        else:
            graph.add(rank, Wait(FINALIZE, is_meeting=True))


def add_batches(graph: Graph, facts: Facts) -> None:
    """A built-in server that is back in its own code has done its part of the batch."""
    done = [r for r, known in facts.items() if stacks.is_between_batches(known.get("stack", ""))]
    if 0 < len(done) < len(facts) and not graph.waits:
        graph.states |= dict.fromkeys(graph.ranks - {*done}, "is still in its batch")
        for rank in done:
            graph.add(rank, Wait(""))
    else:
        graph.left |= set(done) - graph.waits.keys()


def add_states(graph: Graph, facts: Facts) -> None:
    for rank, known in facts.items():
        stack, torch = known.get("stack", ""), known.get("torch", {})
        if not known["running"]:
            graph.left.add(rank)
            graph.states[rank] = "has exited"
        elif (torch or known)["stopped"]:
            graph.faults[rank] = "is stopped"
        elif "\n\ndata loader" in stack:
            graph.states[rank] = "waits for its data loader"
        elif torch.get("is_mute"):
            graph.states[rank] = "holds the GIL"
        graph.places[rank], raised = stacks.main(stack), stacks.handled(stack)
        if raised and not (is_caused_by_peer(1, raised) or is_timeout(raised)):
            graph.raised[rank] = raised


def add_heartbeats(graph: Graph, facts: Facts) -> None:
    """With no other evidence, ranks that have made more steps are taken to wait for the last.

    The oldest heartbeat is no evidence: it is as often that of a rank that was quick.
    """
    beats = {rank: known["beats"] for rank, known in facts.items() if known["running"]}
    if not graph.waits and len(set(beats.values())) > 1:
        fewest = min(beats.values())
        last = frozenset(rank for rank in beats if beats[rank] == fewest)
        graph.states |= dict.fromkeys(last, "has the fewest heartbeats")
        for rank in beats.keys() - last:
            graph.add(rank, Wait("", last))
