"""No pair of an event and a stage is left to chance."""

import inspect

import pytest

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.attempt import stages
from rankguard_launcher.rules.attempt import table as job
from rankguard_launcher.rules.rank import table as rank
from rankguard_launcher.rules.run import table as run
from rankguard_launcher.rules.table import Table, nothing

EVENTS, ORDERS = set(p.Event.__subclasses__()), set(p.Order.__subclasses__())


def events_of(table, key=None):
    return {event for event, its in table.TABLE.rows if key in (None, its)}


def test_the_hub_has_a_rule_for_every_event():
    undecided = {
        p.Ping,
        p.Snapshot,
        p.WorldHeld,
        p.AdapterFailed,
        p.LongAtBarrier,
        p.TimeInMpi,
    }  # these only show that a rank is there
    assert EVENTS - events_of(run) == undecided
    assert EVENTS - events_of(job) == undecided | {p.Paused}


def test_a_supervisor_has_a_rule_for_every_order_and_event():
    assert events_of(rank, p.HUB) == ORDERS
    assert EVENTS - events_of(rank, p.HERE) == {p.Joined, p.Ping}


def test_the_job_has_a_rule_for_every_deadline():
    kinds = {kind for _, kind in inspect.getmembers(stages, inspect.isclass)} - {p.Message}
    assert {kind for kind in kinds if issubclass(kind, p.Message)} <= events_of(job)


@pytest.mark.parametrize(
    "columns",
    [
        [{stages.Joining}],
        [{stages.Joining, stages.Done}],
        [{stages.Joining}, {stages.Joining, stages.Running}],
    ],
)
def test_a_row_that_does_not_name_each_stage_once_does_not_load(columns):
    table = Table(stages.Joining | stages.Running | stages.Done)
    row = {frozenset(named): print for named in columns}
    with pytest.raises(TypeError, match="rules for Ready do not name each stage once"):
        table.add(p.Ready, "", row)


def test_an_event_has_one_row_and_does_nothing_in_the_last_stage():
    table = Table(stages.Joining | stages.Done)
    table.add(p.Ready, "", {table.columns[0]: print})
    assert table.rule(p.Ready(), "", stages.Joining()) is print
    assert table.rule(p.Ready(), "", stages.Done()) is nothing
    with pytest.raises(TypeError, match="Ready has two rows"):
        table.add(p.Ready, "", {table.columns[0]: print})
