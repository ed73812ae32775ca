"""Messages, and releases that meet: a container's and its host's will differ one day."""

import subprocess

import pytest

from harness import ROOT, mpirun
from rankguard_launcher import __version__
from rankguard_launcher.model import protocol as p

FIRST_RELEASE = "9aa45b875efb0032cd04863f91592afd15955855"
MAIN = "from rankguard_launcher.entry import main; main()"


def test_kinds_differ_though_their_fields_agree():
    assert p.Ready() == p.Ready() != p.Beat() and p.Exit(1) != p.Deliver(1)


def test_a_message_is_frozen_and_whole():
    with pytest.raises(AttributeError):
        p.Exit(1).code = 0
    for wrong in (lambda: p.Exit(), lambda: p.Exit(1, 2), lambda: p.Exit(1, status=2)):
        with pytest.raises(TypeError):
            wrong()


def test_what_a_later_release_adds_is_ignored():
    assert p.decode([*p.encode(p.Exit(3)), "more"]) == p.Exit(3)
    assert p.decode(["Novel", 1]) == p.Beat()


def test_what_an_earlier_release_leaves_out_has_its_default():
    assert p.decode(["Signalled", 15]) == p.Signalled(15, again=False)


@pytest.fixture
def first_release(box):
    """The command of that release."""
    (box.dir / "old").mkdir()
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-xC", box.dir / "old", "launcher", "server"], input=archive, check=True)
    path = f"import sys; sys.path[:0] = ['{box.dir}/old/launcher', '{box.dir}/old/server']"
    return ["python", "-c", f"{path}; {MAIN}"]


@pytest.mark.parametrize("old_rank", [0, 1])
def test_releases_that_cannot_talk_say_so(box, first_release, old_rank):
    ranks = [["-n", "1", "rankguard", "--each", "sleep", "999"]] * 2
    ranks[old_rank] = ["-n", "1", *first_release, "--each", "sleep", "999"]
    job = box.call(*mpirun("mpich"), *ranks[0], ":", *ranks[1]).expect(125, "setup-failed")
    message = job.record["cause"]["message"]
    assert "0.1.0" in message and __version__ in message


def test_a_job_of_the_first_release_can_still_be_looked_into_and_stopped(box, first_release):
    job = box.spawn([*first_release, "--each", "python", box.write("mark('up'), hang()")])
    box.marked("up")
    assert "in hang" in box.call("rankguard", "stacks").out
    box.call("rankguard", "stop", "--now")
    job.finish().expect(143, "signal")
