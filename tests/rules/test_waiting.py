"""Whether a rank only waits in MPI."""

from math import inf

import pytest

from rankguard_launcher.model.protocol import AT_BARRIER, IDLE, IN_MPI, UNSEEN
from rankguard_launcher.rules.waiting import STUCK_FOR, Answers, Look, Seen, Waiting

SPINS, WORKS, SLEEPS = (Look(seen, False) for seen in (Seen.IN_MPI, Seen.ELSEWHERE, Seen.NOWHERE))


def after(*looks):
    """One a second, from the first second on."""
    waiting = Waiting(Answers(), 0)
    for now, look in enumerate(looks, 1):
        waiting.judge(look, now)
    return waiting


@pytest.mark.parametrize(
    ("looks", "state", "stuck_at"),
    [
        ([SPINS] * 3, "", inf),
        ([SPINS] * 4, IN_MPI, 4 + STUCK_FOR),
        ([SPINS] * 9, IN_MPI, 4 + STUCK_FOR),
        ([SPINS, SLEEPS, SPINS, SLEEPS, SPINS, SPINS], IN_MPI, 6 + STUCK_FOR),
        ([SPINS] * 4 + [SLEEPS] * 5, IN_MPI, 4 + STUCK_FOR),
        ([SPINS] * 4 + [SLEEPS] * 6, "", inf),
        ([SPINS] * 4 + [WORKS], "", inf),
        ([SPINS] * 3 + [WORKS] + [SPINS] * 3, "", inf),
        ([SPINS.replace(written=n) for n in range(9)], "", inf),
        ([SLEEPS.replace(at_barrier=True)], AT_BARRIER, 1 + STUCK_FOR),
        ([Look(Seen.DENIED, False)], UNSEEN, inf),
        ([SLEEPS] * 10, "", inf),
        ([SLEEPS] * 11, IDLE, inf),
        ([SLEEPS.replace(seconds=n / 10) for n in range(30)], "", inf),
    ],
)
def test_what_a_row_of_looks_means(looks, state, stuck_at):
    waiting = after(*looks)
    assert (waiting.state, waiting.stuck_at) == (state, stuck_at)


def test_a_look_at_a_stopped_rank_starts_the_count_again():
    waiting = after(WORKS, SPINS.replace(is_stopped=True), SPINS, SPINS)
    assert waiting.looks == 2 and waiting.has_been_elsewhere
    assert (after(SPINS).looks, after(SPINS).has_been_elsewhere) == (1, False)


@pytest.mark.parametrize(("took", "patience"), [(3, 30), (0.001, 1)])
def test_a_python_rank_that_has_come_back_from_mpi_gets_ten_times_as_long(took, patience):
    waiting, look = Waiting(answers := Answers(), 0), SPINS.replace(can_be_asked=True)
    assert [waiting.judge(look, 1) for _ in range(5)] == [False, False, False, True, False]
    answers.hear(1 + took)
    assert waiting.judge(look, 10) and waiting.state == ""
    waiting.judge(look, 10 + patience - 0.01)
    assert waiting.state == ""
    waiting.judge(look, 10 + patience)
    assert waiting.state == IN_MPI
