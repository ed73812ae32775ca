"""Releases that meet: a container's and its host's will differ one day."""

import json
import socket

import pytest

from harness import PATIENCE, mpirun, until
from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.model.protocol import VERSION
from rankguard_launcher.sites import tickets

LATER = f"""
import rankguard_launcher as ours, rankguard_launcher.entry as entry
from rankguard_launcher.model import protocol
ours.__version__, protocol.VERSION = "9.0.0", {VERSION + 1}
entry.main()
"""
STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize("later_rank", [0, 1])
def test_releases_that_cannot_talk_say_so(box, later_rank):
    ranks = [["-n", "1", "rankguard", "--each", "sleep", "999"]] * 2
    ranks[later_rank] = ["-n", "1", "python", "-c", LATER, "--each", "sleep", "999"]
    job = box.call(*mpirun("mpich"), *ranks[0], ":", *ranks[1]).expect(125, "setup-failed")
    message = job.record["cause"]["message"]
    assert "9.0.0" in message and __version__ in message


def test_a_supervisor_of_the_first_release_is_told_in_its_own_words(box):
    job = box.spawn(["rankguard", "--each", "sleep", "999"], env=STEP | {"SLURM_PROCID": "0"})
    (file,) = until(lambda: list(box.dir.glob("state/rankguard/launches/*-0")))
    with tickets.dial(file.read_text(), PATIENCE) as sock, sock.makefile() as lines:
        sock.sendall(b'["Joined", 1, 2, "old", "old", false, 0, null]\n')
        welcome, last = json.loads(next(lines)), json.loads(next(lines))
    assert (welcome[0], len(welcome), last) == ("Welcome", 2, ["Exit", 125])
    assert f"0.1.0, which cannot talk to the job's rankguard {__version__}" in job.finish().err
    job.expect(125, "setup-failed")


def test_a_hub_of_the_first_release_is_told_in_its_own_words(box):
    gate, folder = net.Gate(key := bytes(32)), box.dir / "state/rankguard/launches"
    folder.mkdir(parents=True)
    (folder / "slurm-0-0-0-0").write_text(json.dumps({"address": gate.address, "key": key.hex()}))
    job = box.spawn(["rankguard", "--each", "true"], env=STEP | {"SLURM_PROCID": "1"})
    (sock,) = until(lambda: gate.admit(0.1))
    with sock, sock.makefile() as lines:
        joined, failed = map(json.loads, lines)
    gate.close()
    assert joined == ["Joined", 1, 2, socket.gethostname(), socket.gethostname()]
    assert failed[:3] == ["Failed", "setup-failed", 125] and len(failed) == 6
    assert job.finish().code == 125 and "0.1.0" in job.err and __version__ in job.err
