"""One agent on each host speaks to the hub for that host's ranks."""

import contextlib
import json
import signal
import subprocess

import psutil
import pytest

from harness import LONG, until

forms = pytest.mark.parametrize("form", ["inside", "front"])
SRUN = ("-N2", "--ntasks-per-node=2")
WAIT = """
    stray = subprocess.Popen(["setsid", "sleep", "999"])
    mark(f"up{me()}"), await_file("go"), stray.kill()
    """


@pytest.fixture
def lab(labs):
    return labs("linuxproc", nodes=2)


def started(box, lab, form, source=WAIT, flags=LONG, **options):
    job = lab.start(box, source, "--each", *flags, form=form, srun=SRUN, **options)
    return job, [box.marked(f"up{rank}") for rank in range(4)]


def agents(job):
    found = []
    for process in job.survivors():
        with contextlib.suppress(psutil.Error):
            found += [process] if "rankguard-agent" in process.cmdline() else []
    return found


def agent_of_node2(job):
    (agent,) = [each for each in agents(job) if each.environ()["SLURMD_NODENAME"] == "node2"]
    return agent


@pytest.mark.parametrize(("form", "hosts"), [("inside", 1), ("front", 2)])
def test_the_hub_has_one_connection_for_each_other_host(box, lab, form, hosts):
    job, _ = started(box, lab, form)
    (ticket,) = box.dir.glob("state/rankguard/jobs/*.ticket")
    port = json.loads(ticket.read_text())["address"]["port"]
    where = ("on", "node1") if form == "inside" else ("run",)
    connections = lab.do(*where, "ss", "-Htn", "state", "established", f"sport = :{port}")
    assert (len(connections.splitlines()), len(agents(job))) == (hosts, 2)
    view = json.loads(lab.spawn(box, "rankguard", "stacks", "--json").finish().out)
    assert [rank["answered"] for rank in view["ranks"]] == [True] * 4
    (box.dir / "go").touch()
    job.finish().expect(0)


@forms
def test_the_death_of_an_agent_fails_the_job_and_leaves_nothing(box, lab, form):
    job, _ = started(box, lab, form, flags=())
    agent_of_node2(job).kill()
    job.finish(linger=15).expect(122, "node-lost", rank=2)
    assert "on its host died" in job.record["cause"]["message"]


def test_an_agent_outlives_the_parent_that_started_it(box, lab):
    job, _ = started(box, lab, "front", flags=())
    parent = agent_of_node2(job).parent()
    rank = int(parent.environ()["SLURM_PROCID"])
    parent.kill()
    job.finish(linger=15).expect(122, "node-lost", rank=rank)
    assert not any("agent" in cause["message"] for cause in job.record["later_causes"])


@forms
def test_a_save_goes_on_when_the_agent_dies(box, lab, form):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: mark(f"told{me()}"))
        mark(f"up{me()}"), await_file(f"told{me()}")
        if me() > 1: await_file("log0", "log1", "killed"), time.sleep(3)
        log("saved")
        """
    job, _ = started(box, lab, form, source, flags=("--term-grace", "0.2"))
    agent = agent_of_node2(job)
    agent.parent().terminate()
    until(lambda: all(box.has(f"told{rank}") for rank in range(4)), "the signal")
    agent.kill(), (box.dir / "killed").touch()
    job.finish(linger=15).expect(143, "signal")
    assert box.has("log2") and box.has("log3")


def test_no_signal_but_kill_harms_an_agent(box, lab):
    job, _ = started(box, lab, "front")
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT):
        agent_of_node2(job).send_signal(signum)
    (box.dir / "go").touch()
    job.finish().expect(0)


def test_input_reaches_a_rank_behind_an_agent(box, lab):
    source = "mark(f'up{me()}'), print(me(), repr(sys.stdin.read()))"
    job, _ = started(box, lab, "front", source, ("--stdin-rank", "3"), stdin=subprocess.PIPE)
    job.process.stdin.write(b"typed"), job.process.stdin.close()
    assert sorted(job.finish().expect(0).out.splitlines())[2:] == ["2 ''", "3 'typed'"]
