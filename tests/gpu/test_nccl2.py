"""PyTorch's rewritten NCCL backend, as programs/nccl2.py imitates it.

The cases with the mark `new_torch` need PyTorch 2.15 or later, and scripts/compat runs them.
"""

import json
import pickle
import signal
from pathlib import Path

import pytest

from fake_gpus import IN_A_RANK
from harness import until

pytestmark = pytest.mark.torch
NCCL2 = """
    import datetime, torch, torch.distributed as dist, nccl2
    nccl2.join()
    def meet(group=None): dist.all_reduce(torch.ones(1), group=group)
    def stuck(): time.sleep(999)
    """
WATCH = "--each", "--stall-timeout", "3", "--stall-start-timeout", "80"
TIMED_OUT = "[E1231 WorkNCCL.cpp:201] [TC][rank=0] Operation timed out after 3012 ms\n"


def unaware(box, source):
    """A program that has imported rankguard has its start timeout until it heartbeats."""
    script = box.dir / box.write(source)
    plain = "import os\ndef me(): return int(os.environ['RANK'])\n"
    script.write_text(script.read_text().replace("import rankguard\nfrom kit import *\n", plain))
    return ["python", script.name]


def test_the_words_of_its_timeout_mark_a_victim(box):
    source = f"""
    import torch, torch.distributed as dist
    dist.init_process_group("gloo"), dist.barrier()
    if me() == 1: hang()
    dist.all_reduce(torch.ones(1), async_op=True), time.sleep(1)
    os.write(2, {TIMED_OUT.encode()} + b"frame #0\\n" * 30), os.abort()
    """
    box.run(source, "--each").expect(134, "task-failed", rank=1)


@pytest.mark.new_torch
def test_so_does_its_flight_recorder_if_there_are_no_words(box):
    source = """
    meet(), meet(group := dist.new_group(timeout=datetime.timedelta(seconds=12)))
    stuck() if me() else meet(group)
    """
    cause = box.run(NCCL2 + source, "--each").expect(134, "task-failed", rank=1).record["cause"]
    assert "rank 0 timed out" in cause["message"] and "in stuck" in cause["detail"]


@pytest.mark.new_torch
def test_an_abort_of_a_ranks_own_is_still_its_own(box):
    source = """
    meet(group := dist.new_group(timeout=datetime.timedelta(seconds=4)))
    stuck() if me() else (time.sleep(8), os.abort())
    """
    box.run(NCCL2 + source, "--each").expect(134, "task-failed", rank=0)


@pytest.mark.new_torch
def test_its_recorder_is_read_at_a_stall(box):
    source = NCCL2 + "for step in range(9): stuck() if (me(), step) == (1, 5) else meet()"
    job = box.run(None, *WATCH, command=unaware(box, source))
    message = job.expect(123, "stall", rank=1).record["cause"]["message"]
    dump = pickle.loads(Path(job.record["flight_recorder"], "rank_0").read_bytes())
    assert (
        "all_reduce #6" in message and dump["entries"][-1]["profiling_name"] == "nccl2:all_reduce"
    )


@pytest.mark.new_torch
def test_sends_and_receives_alone_are_progress(box):
    source = """
    meet()
    for _ in range(40): (dist.recv if me() else dist.send)(torch.ones(1), 1 - me()), time.sleep(0.2)
    os._exit(0)
    """
    box.run(None, *WATCH, command=unaware(box, NCCL2 + source)).expect(0)


@pytest.mark.alone
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl2", marks=pytest.mark.new_torch)])
@pytest.mark.recorder
@pytest.mark.long
def test_a_slow_rank_is_named_with_its_gpus_reason(box, gpus, backend):
    source = """
    put(f"{me()}.users", f"{os.getpid()} 1000")
    while True: time.sleep(0.08 if me() else 0.05), meet()
    """
    gpus.put("1.throttling", 0x24), gpus.put("2.throttling", 0x80)
    start = (
        NCCL2 if backend == "nccl2" else NCCL2.replace("nccl2.join()", "dist.init_process_group()")
    )
    job = box.start(IN_A_RANK + start + source, "--each")

    def slow():
        return (json.loads(box.call("rankguard", "status", "--json").out)["live"] or {}).get(
            "slow_ranks"
        )

    reason = "GPU 1 is throttled because it is too hot"
    assert [(one["rank"], one["reason"]) for one in until(slow)] == [(1, reason)]
    assert f"The likely reason: {reason}" in box.call("rankguard", "status").out
    job.signal(signal.SIGTERM)
    assert job.finish().record["slow_ranks"][0]["reason"] == reason


def test_the_old_backends_cuda_events_are_queried_only_in_a_job_that_is_ending(box):
    """They are queried by a dump of its recorder with the entries."""
    source = """
    import torch, torch.distributed as dist
    native, hook = torch._C, sys.modules["_rankguard_collectives"]
    hook._backends_of = lambda groups: {"nccl"}
    native._cuda_getDeviceCount, native._cuda_hasPrimaryContext = lambda: 4, lambda n: n == 2
    def log(text): print(text, file=open(f"log{me()}", "a"))
    native._cuda_setDevice = lambda number: log(f"device {number}")
    native._distributed_c10d._dump_nccl_trace = lambda entries, *_: log(entries) or b""
    dist.init_process_group("gloo")
    for _ in range(9): dist.barrier(), time.sleep(0.2)
    time.sleep(999)
    """
    job = box.start(None, *WATCH, "--stall-action", "warn", command=unaware(box, source))
    until(lambda: "The job goes on" in job.err, "the warning")
    box.call("rankguard", "stacks"), job.signal(signal.SIGTERM), job.finish()
    assert set(box.read("log0").split()) == {"False"}
    box.run(None, *WATCH, command=unaware(box, source)).expect(123, "stall")
    assert "device 2\nTrue\n" in box.read("log0")
