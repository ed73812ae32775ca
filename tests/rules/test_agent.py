"""An agent says once what several ranks have said."""

from math import inf

from rankguard_launcher.drivers.agent import program
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.agent import Reports


def test_it_waits_a_moment_for_what_every_rank_will_say():
    agent = Reports()
    assert agent.deadline == inf
    agent.hear(10, 4, p.Ping(), 3), agent.hear(10.001, 5, p.Ping(), 3)
    assert agent.deadline == 10.005
    agent.hear(10.002, 6, p.Ping(), 3)
    assert agent.deadline == 10.002
    assert (agent.take(), agent.deadline, agent.take()) == ([(p.Ping(), [4, 5, 6])], inf, [])


def test_a_failure_waits_for_nothing_and_keeps_its_place():
    agent, said = (
        Reports(),
        [(4, p.RollCallAnswer()), (5, p.Ended("rank", 1)), (5, p.RollCallAnswer())],
    )
    for rank, event in said:
        agent.hear(10, rank, event, 8)
    assert agent.deadline == 10 and agent.take() == [(event, [rank]) for rank, event in said]


def test_a_rank_whose_parent_dies_as_it_starts_is_lost_and_no_set_up_error():
    assert program.cannot_run("python", ProcessLookupError()).kind == "node-lost"
