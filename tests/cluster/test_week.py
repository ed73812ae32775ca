"""The short version of `scripts/bench week`: each fault comes as soon as the last is overcome."""

from contextlib import closing

import pytest

from harness import PATIENCE, Sandbox, until
from training import FAULTS, RANKGUARD, Training

LAUNCHER = f"{RANKGUARD} --peer-timeout 8 --stall-timeout 10 --stall-start-timeout 10m"
TWO = "a kill during a save", "the loss of the first host"


@pytest.mark.torch
@pytest.mark.parametrize("faults", [TWO, pytest.param(FAULTS, marks=pytest.mark.repeat)], ids=len)
@pytest.mark.long
def test_a_training_meets_its_faults_and_ends_with_the_undisturbed_weights(box, labs, faults):
    lab, arguments = labs(nodes=4), [30 * len(faults), 0.2, 5]
    (box.dir / "calm").mkdir()
    with closing(Sandbox(box.dir / "calm")) as calm:
        undisturbed = Training(calm, lab, LAUNCHER, [arguments[0], 0, 1000]).begin(has_spare=False)
        assert undisturbed.codes() == [0, 0, 0]
        weights = calm.read("weights")
    job = Training(box, lab, LAUNCHER, arguments).begin()
    until(lambda: len(job.steps(0)) > 8, "a first save")
    for fault in faults:
        at = job.strike(fault)
        until(lambda at=at: job.step_after(at), f"a recovery from {fault}", 3 * PATIENCE)
        job.bring_host_back()
        known = len(job.steps(0))
        until(lambda known=known: len(job.steps(0)) > known + 8, "the host to be back")
    assert job.codes() == [0, 0, 0, 0] and box.read("weights") == weights != ""
    attempts = job.record()["attempts"]
    assert len(attempts) == len(faults) + 1
    assert not any({*attempt["hosts"]} & {*attempt["excluded"]} for attempt in attempts)
