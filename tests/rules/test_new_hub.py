"""With one command on each host: a hub that loses its hosts, and the hub that follows it."""

import pytest
from story import INT, TERM, ended, from_all, member, stage, to_all

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages as s
from rankguard_launcher.rules.run import succession
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form

SETTINGS = Settings(nnodes=(2, 3), max_restarts=1, peer_timeout=8, term_grace=2)
ALONE = s.HostsChanged([["a", 1, False]], has_majority=False)


def hub_on(host):
    return Run(SETTINGS, Form(host, None, "hosts", nodes=(2, 3), host=host), 0)


def launched(*later):
    """The first hub, once it has launched a rank on each of three hosts."""
    run = hub_on("a")
    run.step(0, to_all(s.Prepared(), s.HostsChanged([[name, 1, True] for name in "abc"])))
    for events in later:
        run.step(0, events)
    return run


JOINED = [member(rank, 3) for rank in range(3)]
SUCCEEDED = JOINED, from_all(ended(0)), from_all(p.CleanedUp([]))


def test_a_hub_that_loses_its_majority_steps_down_if_another_could_follow_it():
    run = launched(*SUCCEEDED)
    _, orders = run.step(60, to_all(ALONE))
    assert s.StepDown in [type(order) for _, order in orders]


def test_a_hub_records_an_end_that_a_majority_knows_of_even_if_those_hosts_have_left():
    run = launched(*SUCCEEDED, to_all(s.EndAgreed(True)))
    run.step(60, to_all(s.LauncherGone(), ALONE))
    _, orders = run.step(60, to_all(s.Swept([])))
    assert [order.verdict.code for _, order in orders if isinstance(order, s.Record)] == [0]


@pytest.mark.parametrize(
    ("heard", "more"),
    [
        ([JOINED[:2]], p.WELCOME_WAIT),
        ([JOINED, from_all(p.Ready(), 2)], p.WELCOME_WAIT),
        ([JOINED, from_all(p.Ready())], 0),
    ],
)
def test_a_new_hub_waits_longer_for_a_missing_host_whose_rank_may_yet_get_its_start(heard, more):
    carried, run = succession.carried_over(launched(*heard)), hub_on("b")
    hosts = s.HostsChanged([["b", 1, True], ["d", 1, True]], missing=1)
    run.step(0, to_all(s.TookOver(carried, 0, "a", True, True), hosts))
    ranks_are_gone_at = SETTINGS.peer_timeout + SETTINGS.cut_off_time + more
    run.step(ranks_are_gone_at - 0.1)
    assert stage(run) == "Regrouping"
    run.step(ranks_are_gone_at), run.step(ranks_are_gone_at)
    assert stage(run) == "Attempting"


@pytest.mark.parametrize(
    ("events", "ends_the_job"), [([TERM], False), ([INT], True), ([s.StopCommand(), TERM], True)]
)
def test_a_stop_ends_the_whole_job_even_while_a_new_hub_waits_for_its_hosts(events, ends_the_job):
    carried, run = succession.carried_over(launched(JOINED)), hub_on("b")
    run.step(0, to_all(s.TookOver(carried, 0, "a", True, True), *events))
    assert stage(run) == ("TakingOver" if ends_the_job else "Done")
    assert succession.carried_over(run)["is_over"] == ends_the_job
    if ends_the_job:
        run.step(1, to_all(s.HostsChanged([["b", 1, True], ["c", 1, True]])))
        assert stage(run) == "Recording"
