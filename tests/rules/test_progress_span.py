"""When an attempt counts as having made progress."""

import pytest

from rankguard_launcher.model.protocol import COLLECTIVES, OUTPUT
from rankguard_launcher.rules.attempt.progress_span import ProgressSpan


@pytest.mark.parametrize(("source", "needed", "first"), [(OUTPUT, 3, 0), (COLLECTIVES, 5, 40)])
def test_ranks_that_tell_of_the_same_steps_late_do_not_add_up(source, needed, first):
    progress = ProgressSpan()
    for step in range(needed - 1):
        for rank in range(8):
            progress.note(10 * step + rank, source, rank)
    assert progress.span is None
    progress.note(last := 10 * (needed - 1), source, 0)
    assert progress.span == (first, last)
