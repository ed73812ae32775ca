"""Who is blamed for a hang, and who is called slow, given what the ranks have told."""

import random
from operator import add
from types import SimpleNamespace

import pytest

from rankguard_launcher.observe.collectives import flight
from rankguard_launcher.rules.hang.blame import diagnose
from rankguard_launcher.rules.hang.graph import Graph, Wait, read
from rankguard_launcher.rules.hang.mpi_pace import MpiPace, Sample
from rankguard_launcher.rules.hang.pace import Arrivals, Pace

OWN = 'main thread (most recent call last):\n  File "train.py", line 9 in step'
C10D = '\n  File "/torch/distributed/distributed_c10d.py", line 1 in '


def rank(counts, waits_in=None, call="all_reduce", sizes="[8]", stack=OWN, running=True, **more):
    """Its last collective in the group `waits_in` is still open."""
    recent = {group: [(n, "all_reduce", "[8]", True)] for group, n in counts.items()}
    if waits_in:
        recent[waits_in] = [(counts[waits_in], call, sizes, False)]
    torch = dict.fromkeys(
        ("is_mute", "stopped", "has_p2p", "has_left", "has_queued_messages"), False
    )
    torch |= {"unsure": [], "messages": []}
    torch |= {"counts": counts, "titles": {g: f"group {g}" for g in counts}, "recent": recent}
    return {"running": running, "stopped": False, "beats": 0, "stack": stack, "torch": torch | more}


def found(*ranks):
    result = diagnose(dict(enumerate(ranks)))
    return result.rank, result.why


WAITS, BEHIND = rank({"0": 6}, "0"), rank({"0": 5})


def test_one_that_is_behind_is_named_with_the_collective():
    why = "rank 1 did not arrive at all_reduce #6 of group 0, where ranks 0,2 waited"
    assert found(WAITS, BEHIND, WAITS) == (1, why)


def test_a_rank_that_could_not_be_looked_at_is_not_taken_to_be_outside_mpi():
    def mpi_rank(in_mpi, stack=OWN):
        return {"running": True, "stopped": False, "beats": 0, "stack": stack, "in_mpi": in_mpi}

    waits = mpi_rank(True)
    assert found(waits, mpi_rank(False, OWN + "2"), waits)[0] == 1
    assert found(waits, mpi_rank(None, OWN + "2"), waits)[0] is None


def test_two_that_are_behind_are_listed_and_nobody_is_blamed():
    blamed, why = found(WAITS, BEHIND, BEHIND)
    assert blamed is None and why.startswith("ranks 1-2 did not arrive")


def test_one_that_left_is_named_only_if_no_living_rank_is_missing():
    left = rank({"0": 5}, running=False)
    assert found(WAITS, left, WAITS)[1].startswith("rank 1 has exited, and did not arrive")
    assert found(WAITS, left, BEHIND)[0] == 2


def test_a_mute_ranks_old_counts_neither_clear_it_nor_accuse_the_rest():
    mute = rank({"0": 2}, unsure=["0"], is_mute=True)
    assert found(WAITS, mute, WAITS)[1].startswith("rank 1 holds the GIL")


@pytest.mark.parametrize("seed", range(50))
def test_in_a_chain_of_groups_only_the_end_is_blamed(seed):
    """Each waits for the next in a group of the two."""
    rng = random.Random(seed)
    order = rng.sample(range(size := rng.randint(3, 12)), size)
    facts = {}
    for place, number in enumerate(order):
        is_last = place == size - 1
        counts = ({} if is_last else {str(place): 4}) | ({str(place - 1): 3} if place else {})
        facts[number] = rank(counts, None if is_last else str(place))
    assert diagnose(facts).rank == order[-1]


def test_the_collective_that_is_named_is_the_one_that_it_alone_holds_up():
    partner, absent = rank({"0": 5, "1": 6}, "1"), rank({"0": 5, "1": 5})
    assert found(WAITS, WAITS, partner, absent)[1].endswith("of group 1, where rank 2 waited")


def test_a_rank_that_idles_in_another_group_is_not_the_one():
    assert found(rank({"1": 6}, "1"), rank({"1": 5}), rank({"2": 9}))[0] == 1


def test_unless_it_may_be_a_send_that_is_awaited():
    assert found(rank({"1": 6}, "1"), rank({"1": 5}, has_p2p=True), rank({"2": 9}))[0] is None


def test_a_rank_that_waits_to_receive_is_cleared():
    assert found(WAITS, rank({"0": 5}, stack=f"{OWN}{C10D}recv"), BEHIND)[0] == 2


def receiving(peer):
    return rank({"0": 5}, stack=f"{OWN}{C10D}recv", messages=[("recv", peer, 0)])


@pytest.mark.parametrize("running", [True, False])
def test_a_bystander_is_not_blamed_for_a_deadlock_of_others(running):
    bystander = rank({"0": 5}, running=running)
    assert found(receiving(1), receiving(0), bystander)[0] is None
    assert found(receiving(1), receiving(2), bystander)[0] == 2


def test_one_that_waits_on_a_handle_is_no_suspect():
    on_handle = rank({"0": 5}) | {"line": "dist.irecv(x, 1).wait()"}
    assert found(on_handle, BEHIND)[0] == 1
    assert found(on_handle, BEHIND, BEHIND)[0] is found(on_handle, WAITS, WAITS)[0] is None


@pytest.mark.parametrize("odd", [{"call": "broadcast"}, {"sizes": "[9]"}])
def test_a_different_call_is_blamed_only_against_a_majority(odd):
    other = rank({"0": 6}, "0", **odd)
    assert found(WAITS, WAITS, other)[0] == 2
    assert found(WAITS, other)[0] is found(WAITS, WAITS, other, other)[0] is None


def test_when_all_are_in_the_same_collective_nobody_is_blamed():
    """As when the network is down."""
    why = "ranks 0-2 wait in all_reduce #6 of group 0, "
    why += "and rankguard cannot tell which rank is at fault"
    assert found(WAITS, WAITS, WAITS) == (None, why)


def test_a_cycle_is_a_deadlock_with_each_members_call_and_line():
    result = diagnose(dict(enumerate([receiving(2), receiving(0), receiving(3), receiving(0)])))
    steps = [f"rank {a} waits in recv from rank {b}" for a, b in ((0, 2), (2, 3), (3, 0))]
    assert (result.rank, result.cycle, result.why) == (
        None,
        [0, 2, 3],
        "deadlock: " + "; ".join(steps),
    )
    assert result.detail.count("line 9 in step") == 3


def test_a_cycle_is_found_among_100_000_ranks():
    graph, late = Graph(range(100_000)), frozenset(range(50_000))
    for number in graph.ranks:
        graph.add(number, Wait("", frozenset([number + 1]) if number in late else late))
    assert set(read(graph).cycle) >= {49_999, 50_000}


def test_an_exception_explains_a_deadlock_but_outranks_no_other_culprit():
    handling = f"{OWN}\n\nwhile handling MemoryError, raised at (most recent call last):"
    retries = rank({"0": 6}, "0", stack=handling)
    assert found(WAITS, retries, BEHIND)[0] == 2
    assert found(rank({"0": 6}, "0", "barrier"), retries)[0] == 1


def test_an_exception_blames_nobody_while_the_others_may_wait_for_each_other():
    def waiting(stack):
        return {"running": True, "stopped": False, "beats": 0, "stack": stack, "in_mpi": True}

    handling = waiting(f"{OWN}1\n\nwhile handling OSError, raised at (most recent call last):")
    assert found(handling, waiting(OWN), waiting(OWN))[0] == 0
    assert found(handling, waiting(OWN), waiting(f"{OWN}2"))[0] is None


def traced(place, call, operation=None, entered=0, tallies=()):
    """One of three ranks, with --trace-mpi."""
    recent = [(entered, call, -1)] * entered
    trace = {"call": call, "operations": [operation] if operation else [], "tallies": tallies}
    trace |= dict.fromkeys(("waits_for_any", "is_active", "polls"), False)
    trace["comms"] = [(1, place, 3, "", entered, recent)]
    return {"running": True, "stopped": False, "beats": 0, "stack": OWN, "mpi": trace}


def test_a_message_that_is_early_does_not_close_a_cycle():
    def receives(place, peer, tag, **more):
        return traced(place, "MPI_Recv", ("receives", "MPI_Recv", 1, peer, tag), **more)

    early = receives(0, 2, 8, tallies=[("sends", 1, 2, 7, 1)])
    result = diagnose(dict(enumerate([early, receives(1, 2, 9), receives(2, -1, 4)])))
    assert (result.rank, result.cycle) == (None, []) and "rank 0 sent tag 7" in result.why


def test_a_traced_rank_is_blamed_though_there_was_no_time_to_look_at_it():
    waits = [traced(place, "MPI_Recv", ("receives", "MPI_Recv", 1, 2, 0)) for place in (0, 1)]
    assert found(*waits, traced(2, "") | {"in_mpi": None})[0] == 2


def test_a_collective_of_one_rank_alone_is_blamed_on_it_once_the_others_finalize():
    alone = traced(0, "MPI_Allreduce", ("joins", "MPI_Allreduce", 1, -1, 1), entered=1)
    blamed, why = found(alone, traced(1, "MPI_Finalize"), traced(2, "MPI_Finalize"))
    assert blamed == 0 and "called MPI_Allreduce where ranks 1-2 called MPI_Finalize" in why


def dumped(*entries):
    """A rank whose NCCL recorder has these. Each is a name, a number, and whether it is over."""
    member = SimpleNamespace(counts={"0": 1}, sent=0, has_left=False, messages=[])
    member.owes, member.is_stopped = lambda *_: False, lambda: False
    member.link = SimpleNamespace(closed=False)
    rows = [
        flight.Entry("0", "", number, name, "[8]", is_over, "->" in name or "<-" in name, 0, 9)
        for name, number, is_over in entries
    ]
    return rank({}) | {"torch": flight.facts(member, rows)}


def test_a_rank_with_work_queued_on_its_gpu_waits_however_little_it_has_queued():
    def queued(last):
        return dumped(*(("all_reduce", n, n < 101) for n in range(95, last + 1)))

    blamed, why = found(queued(104), queued(108), queued(108), queued(108))
    assert blamed is None and "ranks 0-3 wait in all_reduce #101" in why
    assert found(queued(104), queued(108), queued(100), queued(108))[0] == 2


def test_the_entry_that_closes_a_batch_of_sends_is_no_collective():
    def batch(is_over):
        return ("send 0->1", 5, False), ("recv 0<-1", 5, False), ("coalesced", 5, is_over)

    done, waits = ("all_reduce", 5, True), ("all_reduce", 6, False)
    sent = dumped(done, *batch(True), waits)
    assert found(dumped(done, waits), sent, dumped(done, *batch(True)), sent)[0] == 2
    assert found(dumped(done, waits), dumped(done, *batch(False)), dumped(done), sent)[0] == 2


def slow_in_mpi(work, starved=(0, 0, 0, 0), looks=14):
    """All that are named at any look. `work` gives a rank's seconds for a step."""
    pace, named, step, now = MpiPace(), {}, 0, 0.0
    outside = [0.0] * 4
    for look in range(1, looks + 1):
        while now < 2 * look:
            times, step = [work(number, step) for number in range(4)], step + 1
            outside, now = list(map(add, outside, times)), now + max(times)
        shares = zip(outside, starved, strict=True)
        samples = [Sample(now, now - own, step, own * (1 - s), 999) for own, s in shares]
        named |= pace.look(dict(enumerate(samples)))
    return named


def test_under_mpi_a_rank_that_is_half_as_slow_again_is_found_unless_it_is_starved():
    def work(number, _):
        return 0.15 if number == 2 else 0.1

    assert slow_in_mpi(work) == {2: 1.5}
    assert not slow_in_mpi(work, starved=(0, 0, 0.33, 0))


@pytest.mark.parametrize("seed", range(20))
def test_under_mpi_uneven_steps_and_checkpoints_make_nobody_slow(seed):
    rng = random.Random(seed)
    assert not slow_in_mpi(
        lambda n, step: rng.uniform(0.01, 0.2) + 2 * (n == 0 == step % 300), looks=99
    )


def slow_ranks(work, starved=(0, 0, 0, 0), seconds=24):
    """All that are named at any look. `work` gives a rank's seconds for a step."""
    pace, entries, named, now, step = Pace(), [[] for _ in starved], {}, 0.0, 0
    for look in range(4, seconds + 1, 4):
        while now < look:
            step += 1
            for number, own in enumerate(entries):
                own.append(("0", step, now + work(number, step)))
            now = max(own[-1][2] for own in entries) + 0.001
        pace.look({n: Arrivals(own[-1000:], starved[n]) for n, own in enumerate(entries)})
        named |= pace.slow
    return named


@pytest.mark.parametrize("step_time", [0.01, 0.1, 0.3])
def test_a_rank_that_is_half_as_slow_again_is_found_with_its_ratio(step_time):
    rng = random.Random(0)
    named = slow_ranks(lambda n, _: step_time * (1.5 if n == 2 else 1) * rng.uniform(0.95, 1.05))
    assert named == {2: pytest.approx(1.5, abs=0.1)}


@pytest.mark.parametrize("seed", range(20))
def test_uneven_steps_and_rank_0s_checkpoints_make_nobody_slow(seed):
    rng = random.Random(seed)
    assert not slow_ranks(
        lambda n, step: rng.uniform(0.01, 0.2) + 2 * (n == 0 == step % 30), seconds=60
    )


def test_a_rank_that_waits_for_a_processor_is_not_slow():
    assert not slow_ranks(lambda n, _: 0.15 if n == 2 else 0.1, starved=(0, 0, 0.33, 0))


def gave_up(error, **more):
    """A rank that has raised this in all_reduce, and has exited."""
    trace = f'  File "train.py", line 9, in step{C10D}all_reduce\nRuntimeError: [gloo] {error}'
    return rank({"0": 5}, running=False, **more) | {"gave_up": trace}


def test_a_rank_whose_connection_was_closed_blames_the_one_that_left_its_group():
    victim, leaver = gave_up("Connection closed by peer"), rank({"0": 5}, has_left=True)
    result = diagnose(dict(enumerate([victim, leaver, BEHIND])))
    assert {"ranks": "0", "in": "all_reduce", "for": "1"} in result.waits
    result = diagnose(dict(enumerate([victim, leaver])))
    assert (result.rank, result.has_left) == (1, True)


def test_after_a_timeout_one_that_left_its_group_is_not_taken_for_the_cause():
    victim, leaver = gave_up("Timed out waiting 9ms for recv"), rank({"0": 5}, has_left=True)
    result = diagnose(dict(enumerate([victim, leaver, rank({"0": 5}, stack="elsewhere")])))
    assert result.waits == [{"ranks": "0", "in": "all_reduce", "for": None}]
    assert (result.rank, result.has_left) == (2, False)


def test_a_rank_on_the_line_where_another_has_timed_out_is_waiting_too():
    victim = gave_up("Timed out waiting 9ms for recv")
    victim["gave_up"] = victim["gave_up"].replace(f"{C10D}all_reduce", "")
    assert found(victim, BEHIND, rank({"0": 5}, stack="elsewhere"))[0] == 2


def test_behind_an_inner_torchrun_its_own_ranks_are_compared():
    inner = [known | {"rank": number} for number, known in enumerate([WAITS, WAITS, WAITS, BEHIND])]
    assert found({"inner": inner[:2]}, {"inner": inner[2:]})[0] == 3


def untraced(**facts):
    return {"running": True, "stopped": False, "beats": 0, "stack": OWN} | facts


@pytest.mark.parametrize(("uses_mpi", "call"), [(False, "MPI_Init"), (True, "MPI_Finalize")])
def test_the_launchers_barrier_is_mpi_init_until_every_rank_has_used_mpi(uses_mpi, call):
    waits = untraced(at_barrier=True, uses_mpi=True)
    why = f"rank 2 is outside MPI, and ranks 0-1 wait in {call}"
    assert found(waits, waits, untraced(uses_mpi=uses_mpi)) == (2, why)


def test_a_server_that_is_still_in_its_batch_is_named_unless_all_are_done():
    done = untraced(stack=OWN.replace("train.py", "/rankguard/_servers/server.py"))
    assert found(done, untraced(), done) == (1, "rank 1 is still in its batch")
    assert found(done, done, done)[0] is None
