"""How hosts choose the next hub, and how a hub changes who may vote."""

from itertools import combinations

import pytest

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.election import Election, GiveUp, Join, Lead, is_majority
from rankguard_launcher.rules.run.voters import Voters

RUNNING, VERSION = {"is_over": False}, [0, "a", 5]


def election(own, voters="abc", is_hub_gone=False, run=RUNNING):
    """The last hub was a."""
    state = p.JobState(VERSION, [list(voters)], [], [], {name: name for name in voters}, run)
    return Election(Settings(startup_timeout=100), state, own, is_hub_gone, 0)


def ready(name, version=VERSION):
    return p.Standing(name, version, []).replace(is_ready=True)


@pytest.mark.parametrize("voters", ["a", "ab", "abc", "abcd", "abcde", "abcdef"])
def test_of_two_sides_exactly_one_has_the_majority(voters):
    for size in range(len(voters) + 1):
        for side in map(set, combinations(voters, size)):
            other = set(voters) - side
            assert is_majority([voters], side, ()) != is_majority([voters], other, ())


def test_a_host_does_not_lead_until_a_majority_is_ready():
    hosts = election("b")
    assert hosts.outcome(1) is None
    hosts.hear(2, ready("c").replace(is_ready=False))
    assert hosts.outcome(2) is None
    hosts.hear(3, ready("c"))
    assert hosts.outcome(3) == Lead()
    assert hosts.outcome(10) is None, "that answer is stale"


@pytest.mark.parametrize(("version", "outcome"), [(VERSION, None), ([0, "a", 4], Lead())])
def test_the_earlier_voter_leads_unless_it_knows_less(version, outcome):
    hosts = election("c")
    hosts.hear(1, ready("b", version))
    assert hosts.outcome(1) == outcome


@pytest.mark.parametrize(("is_hub_gone", "outcome"), [(True, Lead()), (False, None)])
def test_the_second_of_two_hosts_needs_proof_that_the_first_has_gone(is_hub_gone, outcome):
    assert election("b", "ab", is_hub_gone).outcome(1) == outcome


def test_a_host_joins_a_later_hub_that_another_knows_of():
    hosts = election("b")
    hosts.hear(1, ready("c", [1, "d", 1]).replace(hub="there"))
    assert hosts.outcome(1) == Join("there")


def test_a_minority_gives_up_at_the_start_up_timeout_and_one_host_writes_the_record():
    best, other = election("b", "abcde"), election("c", "abcde")
    best.hear(99, other.standing), other.hear(99, best.standing)
    assert best.outcome(99) is other.outcome(99) is None
    assert (best.outcome(100), other.outcome(100)) == (GiveUp(True), GiveUp(False))


def test_a_better_host_that_leaves_on_a_signal_hands_the_record_on():
    leaver, stayer = election("b"), election("c")
    stayer.hear(1, leaver.standing)
    leaver.is_leaving = True
    stayer.hear(2, leaver.standing), leaver.hear(2, stayer.standing)
    stayer.note_refusal("a"), stayer.note_refusal("b")
    assert (leaver.outcome(2), stayer.outcome(3)) == (GiveUp(False), GiveUp(True))


def test_a_job_that_was_told_to_stop_gets_no_new_hub():
    hosts = election("b", "ab", is_hub_gone=True, run={"is_over": True})
    assert hosts.outcome(1) == GiveUp(True)


def test_voters_change_through_a_step_in_which_both_groups_count():
    voters = Voters("a")

    def update(hosts, *noting):
        for host in noting:
            voters.note(host, voters.state.version)
        voters.update(dict.fromkeys(hosts), RUNNING)
        return ["".join(group) for group in voters.state.voters]

    assert update("abc") == ["abc"]
    assert update("ade") == ["abc"], "no majority has noted the first group"
    assert update("ade", "b") == ["abc", "ade"]
    assert not voters.has_majority("ade") and voters.has_majority("abd")
    assert update("ade", "d") == ["abc", "ade"], "the old group has not noted the step"
    assert update("ade", "b") == ["ade"]
