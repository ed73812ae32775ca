"""For whom a rank waits in MPI, given what --trace-mpi has kept."""

import pytest

from rankguard_launcher.rules.hang.blame import graph_of
from rankguard_launcher.rules.hang.graph import Wait

ANY = -1


def receive(peer, tag=5):
    return "receives", "MPI_Irecv", 1, peer, tag


def send(peer, tag=5):
    return "sends", "MPI_Isend", 1, peer, tag


def sent(peer, count, tag=5):
    return "sends", 1, peer, tag, count


def asked(peer, count, tag=5):
    return "receives", 1, peer, tag, count


def rank(*operations, call=None, tallies=(), entered=0, **more):
    trace = {"call": call or "MPI_Waitall" * bool(operations), "operations": operations}
    trace |= dict.fromkeys(("waits_for_any", "is_active", "polls"), False)
    return trace | {"tallies": tallies, "entered": entered} | more


def graph(*traces, made_by="", places=(0, 1, 2)):
    """Three ranks in one communicator, in which they have those places."""
    facts = {}
    for number, trace in enumerate([*traces, rank(), rank()][:3]):
        trace["comms"] = [(1, places[number], 3, made_by, trace["entered"], [])]
        facts[number] = {"running": True, "stopped": False, "beats": 0, "mpi": trace}
    return graph_of(facts)


def wait_of_0(*traces, **communicator):
    wait = graph(*traces, **communicator).waits[0]
    return wait.what, set(wait.on)


BOTH = receive(1), receive(2)
ASKED_BOTH = asked(1, 3), asked(2, 3)
VAGUE = "MPI_Waitall", set()


@pytest.mark.parametrize("late", [1, 2])
def test_of_several_receives_the_one_whose_message_was_never_sent_is_named(late):
    peers = [rank(tallies=[sent(0, 3 - (peer == late))]) for peer in (1, 2)]
    what = f"MPI_Waitall for MPI_Irecv from rank {late} with tag 5"
    assert wait_of_0(rank(*BOTH, tallies=ASKED_BOTH), *peers) == (what, {late})


def test_if_every_message_was_sent_it_waits_for_one_of_its_peers():
    peers = [rank(tallies=[sent(0, 3)]) for _ in range(2)]
    wait = graph(rank(*BOTH, tallies=ASKED_BOTH), *peers).waits[0]
    assert wait == Wait("MPI_Waitall", may_be=frozenset([1, 2]))


def test_a_call_that_waits_for_any_is_sure_of_a_peer_only_if_it_has_just_one():
    assert wait_of_0(rank(*BOTH, tallies=ASKED_BOTH, waits_for_any=True)) == VAGUE
    to_one = rank(receive(2), send(2), waits_for_any=True)
    assert wait_of_0(to_one) == ("MPI_Waitall", {2})


def test_an_unfinished_receive_is_better_evidence_than_an_unread_send():
    first = rank(send(1), receive(2), tallies=[sent(1, 1), asked(2, 1)])
    assert wait_of_0(first)[1] == {2}
    what = "MPI_Waitall for MPI_Isend to rank 1 with tag 5"
    assert wait_of_0(first, rank(), rank(tallies=[sent(0, 1)])) == (what, {1})


@pytest.mark.parametrize(
    ("receives", "is_unread"),
    [(asked(0, 1), False), (asked(ANY, 1), False), (asked(0, 1, ANY), False),
     (asked(0, 1, tag=6), True), (asked(2, 1), True)],
)  # fmt: skip
def test_a_send_is_unread_unless_some_receive_could_have_taken_it(receives, is_unread):
    first = rank(send(1), send(2), tallies=[sent(1, 1), sent(2, 1)])
    _, on = wait_of_0(first, rank(tallies=[receives]), rank(tallies=[asked(0, 1)]))
    assert on == ({1} if is_unread else set())


def test_a_collective_that_a_rank_has_not_entered_is_unfinished():
    first = rank(receive(ANY), ("joins", "MPI_Ibarrier", 1, ANY, 4), entered=4)
    what = "MPI_Waitall for MPI_Ibarrier #4 of MPI_COMM_WORLD"
    assert wait_of_0(first, rank(entered=4), rank(entered=3)) == (what, {2})
    assert wait_of_0(first, rank(entered=4), rank(entered=4)) == VAGUE


@pytest.mark.parametrize(
    "operation", [("unknown", "", 1, 1, 5), receive(3), ("receives", "MPI_Irecv", 9, 1, 5)]
)
def test_an_operation_that_we_cannot_place_blames_nobody(operation):
    assert graph(rank(operation)).waits[0] == Wait("MPI_Waitall")
    assert graph(rank(operation, send(1))).waits[0] == Wait("MPI_Waitall")


def test_a_peer_whose_messages_were_not_counted_is_not_blamed():
    uncounted, punctual = rank(tallies=None), rank(tallies=[sent(0, 3)])
    assert wait_of_0(rank(*BOTH, tallies=ASKED_BOTH), uncounted, punctual) == VAGUE


def test_peers_are_named_by_their_ranks_in_the_job():
    first = rank(receive(0), receive(1), tallies=[asked(0, 1), asked(1, 1)])
    world = first, rank(tallies=[sent(2, 1)]), rank()
    what = "MPI_Waitall for MPI_Irecv from rank 2 with tag 5 in a communicator from MPI_Comm_split"
    assert wait_of_0(*world, made_by="MPI_Comm_split", places=(2, 0, 1)) == (what, {2})


@pytest.mark.parametrize("senders_call", ["MPI_Finalize", ""])
def test_a_sender_that_has_finalized_after_the_wrong_tag_waits_for_its_receiver(senders_call):
    sender = rank(call=senders_call, tallies=[sent(0, 1, tag=9)])
    waits = graph(rank(receive(1), tallies=[asked(1, 1)]), sender).waits
    assert waits[0].note == "rank 1 sent tag 9"
    expected = Wait("MPI_Finalize", frozenset([0]), is_meeting=True)
    assert waits.get(1) == (expected if senders_call else None)


def test_a_rank_that_polls_waits_for_anybody():
    assert graph(rank(polls=True)).waits == {
        0: Wait("MPI, which it polls or calls from another thread")
    }


def test_nothing_is_concluded_while_one_rank_still_makes_calls():
    result = graph(rank(receive(1)), rank(), rank(is_active=True))
    assert (result.waits, result.unseen) == ({}, {0, 1, 2})
