"""Many ranks, and the limits on strangers."""

import json
import socket

import psutil
import pytest

import crowd
from rankguard._wire import net

FAULT = """
    world = rankguard.connect()
    assert world.run(me) == list(range(world.size))
    world.run(lambda: os.kill(os.getpid(), 9) if me() == rankguard.size() - 1 else hang())
    """


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.long
def test_64_real_ranks(box):
    box.start(FAULT, n=64).finish(patience=400).expect(137, "rank-died", rank=63)


@pytest.mark.parametrize("form", ["inside", "front"])
def test_8_nodes(box, labs, form):
    lab = labs(nodes=8)
    job = lab.start(box, FAULT, form=form, srun=("-N8", "-n8")).finish()
    assert job.expect(137, "rank-died", rank=7).record["cause"]["host"] == "node8"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_thousand_simulated_peers_that_all_fail_give_one_short_account(box):
    crowd.drive(box, 1000, all_fail=True)
    record = box.records()[0]
    assert 1 + len(record["later_causes"]) + record["later_causes_omitted"] == 999


def test_too_few_descriptors_for_the_ranks_are_refused_quickly(box):
    env = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "500", "SLURM_STEP_ID": "0"}
    job = box.call("prlimit", "--nofile=256", "rankguard", "--term-grace", "0.1", "true", env=env)
    assert "ulimit -Hn" in job.expect(125, "setup-failed").err


@pytest.mark.parametrize("descriptors", [256, 4096])
def test_silent_strangers_cannot_fill_the_hub_or_lock_its_owner_out(box, descriptors):
    script = box.write("mark('up')\nwhile not rankguard.should_stop(): time.sleep(0.01)")
    job = box.spawn(["prlimit", f"--nofile={descriptors}", "rankguard", "--each", "python", script])
    hub = psutil.Process(box.marked("up")["agent"])
    (ticket,) = (box.dir / "state/rankguard/jobs").glob("*.ticket")
    port, before = json.loads(ticket.read_text())["address"]["port"], hub.memory_info().rss
    psutil.Process().rlimit(
        psutil.RLIMIT_NOFILE, (psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1],) * 2
    )
    strangers = [socket.create_connection(("127.0.0.1", port), 60) for _ in range(2000)]
    try:
        assert len(strangers[-1].recv(100)) == 16
        assert hub.num_fds() < min(net.MAX_STRANGERS + 50, descriptors * 0.6)
        assert hub.memory_info().rss < before + (4 << 20)
        assert box.call("rankguard", "stop").code == 0
        assert job.finish().expect(0, "notice")
    finally:
        for sock in strangers:
            sock.close()
