"""Which callers get a seat, where there is one command on each host."""

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.seats import Seats


def host(name, number=None, **changes):
    return p.Arrived(p.VERSION, "1", name, "job", {"--nnodes": "3"}, number, 2).replace(**changes)


def seated(*hosts, most=3):
    seats = Seats(Settings(nnodes=[most, most], peer_timeout=8), hosts[0], "id", 0)
    for caller, each in enumerate(hosts[1:], 1):
        seats.arrive(0, caller, each)
    return seats, names(seats.step(0))


def names(orders):
    return next([row[0] for row in o.hosts] for _, o in orders if isinstance(o, stages.Mustered))


def kinds(orders, caller):
    return [type(order) for to, order in orders if to == caller]


def test_hosts_with_no_number_fill_the_gaps_and_equal_names_are_told_apart():
    assert seated(host("a"), host("b", 0), host("a"))[1] == ["b", "a", "a#2"]


def test_a_rival_is_refused_only_once_the_holder_has_answered():
    seats, _ = seated(host("a", 0), host("b", 1))
    seats.arrive(0.1, 2, host("c", 1))
    assert seats.step(0.1) == [(1, p.Beat())]
    seats.hear(0.2, 1)
    orders = seats.step(0.2)
    assert kinds(orders, 2) == [p.Leave, p.HangUp] and kinds(orders, p.HERE) == [stages.Disagreed]


def test_a_rival_gets_the_seat_of_a_holder_that_stays_silent():
    seats, _ = seated(host("a"), host("b"), most=2)
    seats.arrive(1, 2, host("c"))
    assert kinds(seats.step(8), 2) == [p.Beat]
    orders = seats.step(9)
    assert kinds(orders, 1) == [p.HangUp] and p.Seated in kinds(orders, 2)
    assert names(orders) == ["a", "c"]


def test_another_job_is_no_news_for_ours_but_another_release_is():
    seats, _ = seated(host("a"))
    seats.arrive(0, 1, host("b", job="other", terms={}))
    assert kinds(seats.step(0), p.HERE) == []
    seats.arrive(0, 2, host("b", version=99, release="9.0"))
    assert "rankguard 9.0" in seats.step(0)[0][1].why


def test_a_host_that_returns_does_not_join_the_job_that_has_followed_its_own():
    seats, _ = seated(host("a"))
    seats.arrive(0, 1, host("b", returns_to="an earlier id"))
    seats.arrive(0, 2, host("c", returns_to="id"))
    orders = seats.step(0)
    assert orders[0][1].code == 122 and names(orders) == ["a", "c"]
