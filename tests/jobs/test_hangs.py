"""The rank that hangs or lags is named, in a PyTorch program that knows nothing of us."""

import json
import pickle
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from harness import ROOT, until
from tiers import has_pytorch

TRAINER = ["python", ROOT / "scripts/benchmarks/trainer.py"]
HAS_RECORDER = has_pytorch("recorder")
WATCH = ("--each", "--stall-timeout", "3", "--stall-start-timeout", "80")
# The learnt rule waits five minutes at least, which no setting changes.
IMPATIENT = """
    from rankguard_launcher import entry
    from rankguard_launcher.rules.attempt import stall
    stall.SHORTEST = 2
    entry.main()
    """
TORCH = """
    import datetime, torch, torch.distributed as dist
    def join(seconds=600): dist.init_process_group(timeout=datetime.timedelta(seconds=seconds))
    def meet(group=None): dist.all_reduce(torch.ones(1), group=group)
    """


def plain(box, source):
    """The usual prelude imports rankguard, as a program does that may yet heartbeat."""
    script = box.dir / box.write(TORCH + source)
    text = script.read_text().replace("import rankguard\nfrom kit import *\n", "")
    script.write_text(f"import os\nRANK = int(os.environ['RANK'])\n{text}")
    return ["python", script.name]


def trainer(fault, rank=2, *more):
    return [*TRAINER, "--fault", fault, "--rank", rank, *more]


def as_this_pytorch_can_say(words):
    """Only the flight recorder knows a collective's number and group."""
    return words if HAS_RECORDER else re.sub(r" #\d.*", "", words)


def status(box):
    return json.loads(box.call("rankguard", "status", "--json").out)["live"] or {}


@pytest.mark.parametrize(
    ("fault", "says", "shows"),
    [
        ("sleep", "rank 2 did not arrive at all_reduce #6 of the default group", "in stuck"),
        ("gil", "rank 2 holds the GIL, and did not arrive at all_reduce #6", "in stuck"),
        ("stop", "rank 2 is stopped, and did not arrive at all_reduce #6", "in stuck"),
        ("loader", "rank 2 waits for its data loader, and did not arrive", "in __getitem__"),
        pytest.param(
            "mismatch",
            "rank 2 called barrier where ranks 0-1,3 called all_reduce",
            "in barrier",
            marks=pytest.mark.recorder,
        ),
        ("subgroup", "rank 2 did not arrive at all_reduce #6 of group 2, where rank 3", "in stuck"),
    ],
)
@pytest.mark.torch
def test_a_stall_names_the_rank_though_a_thread_keeps_logging(box, fault, says, shows):
    env = {"TMPDIR": "."}  # multiprocessing leaves its sockets there if it gets TERM
    job = box.run(None, *WATCH, n=4, command=trainer(fault), env=env)
    cause = job.expect(123, "stall", rank=2).record["cause"]
    assert as_this_pytorch_can_say(says) in cause["message"]
    assert "judging by collectives" in cause["message"]
    assert cause["host"] == job.record["host"] and any(shows in line for line in job.said)
    assert ("flight_recorder" in job.record) == HAS_RECORDER
    if HAS_RECORDER:
        dump = pickle.loads(Path(job.record["flight_recorder"], "rank_0").read_bytes())
        assert not dump["entries"][-1]["retired"]


@pytest.mark.parametrize(
    ("then", "blamed"),
    [
        ("RANK < 2 and dist.recv(torch.ones(1), 1 - RANK)", None),
        pytest.param(
            "time.sleep(999) if RANK == 2 else dist.recv(torch.ones(1), 1 - RANK)",
            None,
            marks=pytest.mark.repeat,
        ),
        ("time.sleep(999) if RANK == 2 else dist.recv(torch.ones(1), RANK + 1)", 2),
        ("RANK == 1 and time.sleep(999)\n    dist.irecv(torch.ones(1), 1).wait()", 1),
    ],
)
@pytest.mark.torch
def test_sends_and_receives_are_followed_to_the_rank_that_is_awaited(box, then, blamed):
    command = plain(box, f"join(), meet()\n    {then}\n")
    box.run(None, *WATCH, n=3, command=command).expect(123, "stall", rank=blamed)


@pytest.mark.torch
@pytest.mark.long
def test_a_pipelines_stage_that_sleeps_is_named(box):
    source = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    class Stage(torch.nn.Linear):
        def forward(self, x):
            if RANK == 1 and step == 2: time.sleep(999)
            return super().forward(x)
    join()
    stage = PipelineStage(Stage(4, 4), RANK, 3, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=torch.nn.MSELoss())
    for step in range(5):
        schedule.step(*[torch.ones(4, 4)] * (RANK == 0), target=torch.ones(4, 4))
        print(step)
    """
    flags = *WATCH, "--progress-pattern", "^1$"
    cause = (
        box.run(None, *flags, n=3, command=plain(box, source))
        .expect(123, "stall", 1)
        .record["cause"]
    )
    assert "from rank 1" in cause["message"] or "to rank 1" in cause["message"]
    assert "in forward" in cause["detail"]


@pytest.mark.torch
def test_a_rank_with_one_batch_fewer_is_named_and_not_its_victim(box):
    source = "join()\n    for _ in range(5 - RANK): meet()\n    dist.destroy_process_group()"
    job = box.run(None, "--each", command=plain(box, source)).expect(1, "task-failed", rank=1)
    assert "it left early" in job.record["cause"]["message"]
    assert job.record["later_causes"][0]["rank"] == 0


@pytest.mark.torch
@pytest.mark.long
def test_a_connection_of_the_programs_own_is_not_blamed_on_a_rank_that_has_finished(box):
    source = """
    join(), meet(), dist.destroy_process_group()
    if RANK == 0: time.sleep(1); raise ConnectionResetError("Connection reset by peer")
    """
    box.run(None, "--each", command=plain(box, source)).expect(1, "task-failed", rank=0)


@pytest.mark.torch
@pytest.mark.long
def test_a_rank_that_has_raised_and_waits_in_finally_is_named_with_its_exception(box):
    source = """
    def load(): raise ValueError("a bad batch")
    join(), meet()
    try: load() if RANK else meet()
    finally: dist.barrier()
    """
    job = box.run(None, *WATCH, command=plain(box, source)).expect(123, "stall", rank=1)
    assert "rank 1 raised ValueError: a bad batch" in job.record["cause"]["message"]
    assert any("in load" in line for line in job.said)


@pytest.mark.torch
def test_a_long_evaluation_in_which_every_rank_prints_is_no_stall(box):
    source = """
    join(), meet(), time.sleep(0.5), meet()
    for batch in range(30): print("evaluating", batch), time.sleep(0.3)
    meet(), os._exit(0)  # unloading PyTorch can outlast the stall timeout
    """
    box.run(None, *WATCH, command=plain(box, source)).expect(0)


@pytest.mark.parametrize(("size", "asleep", "blamed"), [(2, [1], 1), (3, [1, 2], None)])
def test_a_python_rank_that_waits_in_mpi_is_cleared(mpi, size, asleep, blamed):
    source = f"barrier(), rankguard.heartbeat()\nif me() in {asleep}: hang()\nbarrier()"
    mpi.run(source, *WATCH, n=size).expect(123, "stall", rank=blamed)


@pytest.mark.slow
def test_a_rank_that_is_frozen_as_the_stall_is_found_is_still_seen_to_wait_in_mpi(box):
    source = """
        barrier(), mark(f"up{me()}"), rankguard.heartbeat()
        while me() and not os.path.exists("frozen"):
            with rankguard.phase("which restarts the stall clock"): time.sleep(0.1)
        hang() if me() else barrier()
        """
    job = box.start(source, *WATCH, n=2)
    waiter = psutil.Process(box.marked("up0")["pid"])
    until(lambda: "in barrier" in box.call("rankguard", "stacks").out.partition("== rank 0")[2])
    waiter.suspend(), (box.dir / "frozen").touch()
    until(lambda: job.record["cause"], "the stall"), time.sleep(1)
    waiter.resume()
    assert "is outside MPI" in job.finish().expect(123, "stall", rank=1).err


@pytest.mark.torch
@pytest.mark.long
def test_nobody_is_blamed_when_nobody_waits(box):
    job = box.run(None, *WATCH, n=3, command=trainer("all")).expect(123, "stall", rank=None)
    assert job.record["cause"]["message"].endswith("rankguard cannot tell which rank is at fault")


@pytest.mark.torch
@pytest.mark.long
def test_with_no_flight_recorder_the_counts_name_the_rank_of_a_ddp_job(box):
    env = {"TORCH_FR_BUFFER_SIZE": "0"}
    job = box.run(None, *WATCH, n=2, command=trainer("sleep", 0, "--ddp"), env=env)
    assert "flight_recorder" not in job.expect(123, "stall", rank=0).record


@pytest.mark.torch
@pytest.mark.long
def test_the_trainers_of_an_inner_torchrun_are_told_apart(box):
    torchrun = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "3"]
    quietly = "sh", "-c", 'exec "$@" 2>/dev/null', "sh"  # or its warnings would end the start
    command = [*quietly, *torchrun, *trainer("sleep")[1:]]
    flags = ("--each", "--stall-timeout", "3", "--stall-start-timeout", "80")
    job = box.run(None, *flags, form="alone", command=command)
    assert job.expect(123, "stall", rank=2).record["cause"]["host"] == job.record["host"]


@pytest.mark.parametrize("form", ["local", "inside"])
@pytest.mark.torch
def test_a_collectives_timeout_blames_the_rank_that_did_not_arrive(box, form):
    source = """
    def stuck(): time.sleep(999)
    join(), meet()
    pair = dist.new_group([1, 2], timeout=datetime.timedelta(seconds=3))
    if RANK == 2: stuck()
    if RANK == 1: meet(pair)
    meet()
    """
    job = box.run(None, "--each", n=3, form=form, command=plain(box, source))
    cause = job.expect(1, "task-failed", rank=2).record["cause"]
    assert "all_reduce #1 of group 1" in cause["message"] and "in stuck" in cause["detail"]
    assert job.record["later_causes"][0]["rank"] == 1 and job.record["stacks"]


@pytest.mark.parametrize(("absent", "blamed"), [((1,), 1), ((1, 2), None)])
@pytest.mark.torch
def test_a_stores_timeout_blames_the_one_that_did_not_come_or_nobody(box, absent, blamed):
    source = f"""
    join()
    store = dist.distributed_c10d._get_default_store()
    store.set_timeout(datetime.timedelta(seconds=2)), meet()
    if RANK in {absent}: time.sleep(999)
    store.get("never set")
    """
    job = box.run(None, "--each", n=3, command=plain(box, source))
    assert "did not arrive" in job.expect(1, "task-failed", blamed).record["cause"]["message"]


@pytest.mark.torch
def test_a_rank_that_never_joins_the_group_is_named(box):
    source = """
    open(f"up{RANK}", "w")
    while RANK == 2 or not all(os.path.exists(f"up{rank}") for rank in range(3)): time.sleep(0.01)
    join(10)
    """
    job = box.run(None, "--each", n=3, command=plain(box, source)).expect(1, "task-failed", rank=2)
    assert "init_process_group" in job.record["cause"]["message"]


@pytest.mark.torch
def test_nccls_watchdog_is_taken_for_a_victim(box):
    """Its words and its abort, as in ProcessGroupNCCL.cpp, on a group of Gloo's."""
    source = """
    join(), meet()
    if RANK == 1: time.sleep(999)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    time.sleep(1)
    words = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)\\n"
    os.write(2, (words + "frame #0\\n" * 30).encode()), os.abort()
    """
    box.run(None, "--each", command=plain(box, source)).expect(134, "task-failed", rank=1)


@pytest.mark.torch
def test_a_timeout_that_the_program_handles_ends_nothing(box):
    source = """
    join()
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    try: time.sleep(5) if RANK else meet(group)
    except RuntimeError as error: print(error, file=sys.stderr)
    meet()
    """
    job = box.run(None, "--each", command=plain(box, source)).expect(0)
    assert "Timed out" in job.err and not job.said


@pytest.mark.torch
@pytest.mark.long
def test_output_counts_again_once_a_rank_is_left_to_itself(box):
    source = """
    join()
    for _ in range(25): meet(), time.sleep(0.2)
    for _ in range(25 * (RANK == 0)): print("writing up"), time.sleep(0.2)
    if RANK == 0: os._exit(0)  # unloading PyTorch can outlast the stall timeout
    """
    box.run(None, *WATCH, command=plain(box, source)).expect(0)


@pytest.mark.torch
def test_a_pytorch_that_differs_falls_back_to_output_and_status_says_so(box):
    source = """
    del dist.ProcessGroup._get_sequence_number_for_group
    join()
    while not os.path.exists("go"): meet(), print("step"), time.sleep(0.1)
    time.sleep(999)
    """
    job = box.start(None, *WATCH, n=1, command=plain(box, source))
    said = (
        "progress is judged by output, since this PyTorch's collectives cannot be read (Attribute"
    )
    until(lambda: "step" in job.out and said in box.call("rankguard", "status").out)
    (box.dir / "go").touch()
    assert "judging by output" in job.finish().expect(123, "stall").err


@pytest.mark.torch
def test_with_no_flag_a_stall_gets_one_warning_and_the_job_goes_on(box):
    source = """
    def held_up():
        while not os.path.exists("go"): time.sleep(0.01)
    join()
    for step in range(40):
        if (RANK, step) == (1, 30): held_up()
        meet(), time.sleep(0.1)
    """
    command = plain(box, source)
    job = box.spawn(["python", box.write(IMPATIENT, "impatient.py"), "-n2", "--each", *command])
    until(lambda: "in held_up" in job.err, "the warning")
    (box.dir / "go").touch()
    record = job.finish().expect(0).record
    assert job.err.count("no progress") == 1 and "rank 1 did not arrive" in job.said[0]
    assert "in held_up" in Path(record["stacks"]).read_text()


def test_auto_ends_a_job_by_the_learnt_rule(box):
    script = "sleep 3; for i in $(seq 20); do echo $i; sleep 0.1; done; touch done; sleep 999"
    flags = ("-n2", "--each", "--stall-timeout", "auto")
    box.call("python", box.write(IMPATIENT), *flags, "sh", "-c", script).expect(123, "stall")
    assert box.has("done")


@pytest.mark.alone
@pytest.mark.recorder
@pytest.mark.torch
@pytest.mark.long
def test_a_slow_rank_is_named_while_it_runs_and_in_the_record(box):
    command = trainer("slow", 1, "--steps", "100000", "--pause", "0.05")
    job = box.start(None, "--each", n=3, command=command)
    (slow,) = until(lambda: status(box).get("slow_ranks"), "the slow rank")
    assert slow["rank"] == 1 and 1.3 < slow["ratio"] < 1.7
    assert f"slow: rank 1 on {slow['host']} takes 1." in box.call("rankguard", "status").out
    job.signal(signal.SIGTERM)
    assert [each["rank"] for each in job.finish().expect(143, "signal").record["slow_ranks"]] == [1]


@pytest.mark.torch
@pytest.mark.long
def test_no_rank_of_a_balanced_job_is_slow_on_a_busy_machine(box):
    source = """
    torch.set_num_threads(1), join()
    ends, stop = time.monotonic() + 22, torch.zeros(1)
    while not stop:
        sum(range(1_000_000))
        dist.all_reduce(stop.fill_(time.monotonic() > ends))
    """
    with subprocess.Popen(["taskset", "-c", "0", "sh", "-c", "while :; do :; done"]) as hog:
        try:
            job = box.run(None, "--each", n=3, command=plain(box, source))
        finally:
            hog.kill()
    assert job.expect(0).record["slow_ranks"] == []
