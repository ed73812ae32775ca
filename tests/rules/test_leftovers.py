"""How long a job that has succeeded waits for what its command left running."""

import signal
from types import SimpleNamespace

import pytest

from rankguard_launcher.rules.ending.ending import Ending
from rankguard_launcher.rules.ending.leftovers import AfterSuccess, Outcome


def end_of(works_until, holds_until=0, may_wake=False):
    wait = AfterSuccess(120, 0)
    leftover = SimpleNamespace(key=1, state="S", seconds=int, has_connection=lambda: may_wake)
    leftover.moved, leftover.nap = lambda: min(now, works_until), lambda: None
    for now in range(2000):
        if (outcome := wait.judge([leftover], now <= holds_until, now)) != Outcome.WAIT:
            return now, outcome
    return None


@pytest.mark.parametrize(
    ("leftover", "end"),
    [
        ({"works_until": 0}, (5, Outcome.IDLE)),
        ({"works_until": 2}, (7, Outcome.IDLE)),
        ({"works_until": 0, "may_wake": True}, (120, Outcome.IDLE)),
        ({"works_until": 9999}, (120, Outcome.CUT)),
        ({"works_until": 0, "holds_until": 9999}, (120, Outcome.IDLE)),
        ({"works_until": 1000, "holds_until": 9999}, (1120, Outcome.IDLE)),
        ({"works_until": 9999, "holds_until": 9999}, None),
        ({"works_until": 9999, "holds_until": 500}, (620, Outcome.CUT)),
    ],
)
def test_when_and_how_the_wait_ends(leftover, end):
    assert end_of(**leftover) == end


def test_a_process_on_its_way_out_is_spared_no_longer_once_its_host_is_cut_off():
    rank = SimpleNamespace(pid=2, parent=1, key=(2, 0), state="S", exiting=False)
    rank.input_pipe, rank.is_shell, rank.written, rank.positions = str, bool, int, set
    rank.is_cleaner, rank.moved, rank.seconds = bool, int, float
    ending = Ending(0, 30, 120, [rank])
    assert not ending.look(1, [rank], leaving=[2])
    ending.shorten_grace(2, 5)
    assert (rank, signal.SIGTERM) in ending.look(2, [rank], leaving=[2])
    assert ending.look(7, [rank], leaving=[2]) == [(rank, signal.SIGKILL)]
