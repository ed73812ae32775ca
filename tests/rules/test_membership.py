"""Which callers get a seat, where there is one command on each host."""

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.membership import Membership


def host(name, number=None, **changes):
    return p.HostJoined(p.VERSION, "1", name, "job", {"--nnodes": "3"}, number, 2).replace(
        **changes
    )


def admitted(*hosts, most=3):
    members = Membership(Settings(nnodes=[most, most], peer_timeout=8), hosts[0], "id", 0)
    for caller, each in enumerate(hosts[1:], 1):
        members.arrive(0, caller, each)
    return members, names(members.step(0))


def names(orders):
    return next(
        [row[0] for row in o.hosts] for _, o in orders if isinstance(o, stages.HostsChanged)
    )


def kinds(orders, caller):
    return [type(order) for to, order in orders if to == caller]


def test_hosts_with_no_number_fill_the_gaps_and_equal_names_are_told_apart():
    assert admitted(host("a"), host("b", 0), host("a"))[1] == ["b", "a", "a#2"]


def test_a_rival_is_refused_only_once_the_holder_has_answered():
    members, _ = admitted(host("a", 0), host("b", 1))
    members.arrive(0.1, 2, host("c", 1))
    assert members.step(0.1) == [(1, p.Ping())]
    members.hear(0.2, 1)
    orders = members.step(0.2)
    assert kinds(orders, 2) == [p.JobOver, p.HangUp] and kinds(orders, p.HERE) == [
        stages.HostDisagrees
    ]


def test_a_rival_gets_the_seat_of_a_holder_that_stays_silent():
    members, _ = admitted(host("a"), host("b"), most=2)
    members.arrive(1, 2, host("c"))
    assert kinds(members.step(8), 2) == [p.Ping]
    orders = members.step(9)
    assert kinds(orders, 1) == [p.HangUp] and p.HostAdmitted in kinds(orders, 2)
    assert names(orders) == ["a", "c"]


def test_another_job_is_no_news_for_ours_but_another_release_is():
    members, _ = admitted(host("a"))
    members.arrive(0, 1, host("b", job="other", terms={}))
    assert kinds(members.step(0), p.HERE) == []
    members.arrive(0, 2, host("b", version=99, release="9.0"))
    assert "rankguard 9.0" in members.step(0)[0][1].why


def test_a_host_that_returns_does_not_join_the_job_that_has_followed_its_own():
    members, _ = admitted(host("a"))
    members.arrive(0, 1, host("b", returns_to="an earlier id"))
    members.arrive(0, 2, host("c", returns_to="id"))
    orders = members.step(0)
    assert orders[0][1].code == 122 and names(orders) == ["a", "c"]


def test_a_dismissed_host_loses_its_vote_only_if_it_has_said_that_it_leaves():
    members, _ = admitted(*(host(name, id=name) for name in "abc"))
    members.hear(1, 1, p.HostLeaving(has_ranks=True))
    assert p.HangUp not in kinds(members.step(1), 1)
    members.dismiss(["b", "c"])
    assert members.voters.gone == {"b"} and names(members.step(1)) == ["a"]


def test_a_host_that_leaves_with_no_ranks_is_let_go_at_once():
    members, _ = admitted(*(host(name, id=name) for name in "ab"))
    members.hear(1, 1, p.HostLeaving(has_ranks=False))
    assert (1, p.HangUp(is_on_purpose=True)) in members.step(1)
    assert members.voters.gone == {"b"}
