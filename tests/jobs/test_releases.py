"""Releases that meet: a container's and its host's will differ one day."""

import json

import pytest

from harness import PATIENCE, mpirun, until
from rankguard_launcher import __version__
from rankguard_launcher.model.protocol import VERSION
from rankguard_launcher.sites import tickets

LATER = f"""
import rankguard_launcher as ours, rankguard_launcher.entry as entry
from rankguard_launcher.model import protocol
ours.__version__, protocol.VERSION = "9.0.0", {VERSION + 1}
entry.main()
"""
COMMAND = ["rankguard", "--each", "--term-grace", "1", "sleep", "999"]
STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize("later_rank", [0, 1])
def test_releases_that_cannot_talk_say_so(box, later_rank):
    ranks = [["-n", "1", *COMMAND]] * 2
    ranks[later_rank] = ["-n", "1", "python", "-c", LATER, *COMMAND[1:]]
    job = box.call(*mpirun("mpich"), *ranks[0], ":", *ranks[1]).expect(125, "setup-failed")
    message = job.record["cause"]["message"]
    assert "9.0.0" in message and __version__ in message


def test_a_rank_of_a_release_with_no_agents_is_told_too(box):
    job = box.spawn(COMMAND, env=STEP | {"SLURM_PROCID": "0"})
    (file,) = until(lambda: list(box.dir.glob("state/rankguard/launches/*-0")))
    with tickets.dial(file.read_text(), PATIENCE) as sock, sock.makefile() as lines:
        sock.sendall(b'["Joined", 1, 2, "old", "old", false, 0, null, 2, "0.2.0"]\n')
        assert json.loads(next(lines)) == ["Exit", 125]
    assert f"0.2.0, which cannot talk to the job's rankguard {__version__}" in job.finish().err
    job.expect(125, "setup-failed")
