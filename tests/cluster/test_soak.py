"""A short soak. scripts/soak runs a long one."""

import pytest

from soak import soak


@pytest.mark.slurm
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.repeat] * (seed >= 5)) for seed in range(20)]
)
def test_the_promises_hold(seed):
    outcome, problem = soak(seed)
    assert outcome != "BROKEN", problem
