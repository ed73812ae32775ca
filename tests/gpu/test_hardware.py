"""Was it the program or the machine? The GPUs are those of fake_gpus.py."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from fake_gpus import IN_A_RANK
from harness import until

HOST = os.uname().nodename
FAULT, BUG = "This is a hardware fault.", "This is a bug in the program, and not a hardware fault."
WAITS = """
    mark(f"up{me()}"), await_file("go")
    os.abort() if me() == 1 else hang()
    """


def running(box, gpus, *flags, source=WAITS, **options):
    job = box.start(IN_A_RANK + source, "--each", *flags, **options)
    until(lambda: any("GetMemoryInfo" in call[-1] for call in gpus.calls()), "the first reading")
    box.marked("up0"), box.marked("up1")
    return job


def crash(box, job):
    (box.dir / "go").touch()
    return job.finish().expect(134, "task-failed", rank=1).record["cause"]["message"]


@pytest.mark.parametrize("form", ["local", "inside"])
def test_a_gpu_that_falls_off_the_bus_is_in_the_cause_and_every_view(box, gpus, form):
    job = running(box, gpus, "--metrics", "job.prom", form=form)
    gpus.xid(3, 79), gpus.put("3.lost", 1), gpus.xid(1, 43)
    said = f"GPU 3 on {HOST} fell off the bus (Xid 79). {FAULT}"
    assert crash(box, job) == f"killed by SIGABRT. {said}"
    assert said in job.err and f"Keep the next job off {HOST}" in job.err
    event = job.record["hardware"][0]
    assert (event["xid"], event["kind"], event["uuid"][:5]) == (79, "fault", "GPU-3")
    labels = [sample.labels for sample in box.metrics()["hardware_events_total"]]
    assert {"GPU 3", "79", "fault", HOST} <= set(labels[0].values())
    assert "fell off the bus (Xid 79)" in box.call("rankguard", "report").out
    hosts = box.call("rankguard", "report", "--hosts").out
    assert f"hardware fault on {HOST}: GPU 3 fell off the bus (Xid 79), 1 time" in hosts
    assert hosts.count("fell off the bus") == 1


@pytest.mark.parametrize(
    ("xid", "repair", "ending"),
    [
        (31, 0, f"illegal memory address (Xid 31). {BUG}"),
        (109, 0, f"in time (Xid 109). {BUG}"),
        (109, 1, f"in time (Xid 109), and needs to be reset. {FAULT}"),
        (109, -1, "whether the hardware or the program is at fault."),
        (None, 2, f"needs its host to be rebooted. {FAULT}"),
    ],
)
def test_an_xid_is_called_what_it_is(box, gpus, xid, repair, ending):
    job = running(box, gpus)
    gpus.put("0.repair", repair), xid and gpus.xid(0, xid)
    assert crash(box, job).endswith(ending)
    assert ("Keep the next job off" in job.err) == ending.endswith(FAULT)
    assert ("CUDA_LAUNCH_BLOCKING=1" in job.err) == ending.endswith(
        BUG
    ) and "core file" not in job.err


def test_with_nothing_to_report_the_summary_says_so(box, gpus):
    gpus.xid(0, 79)  # another job's, before this one
    job = running(box, gpus)
    gpus.xid(0, 63), gpus.xid(0, 92)
    assert crash(box, job) == "killed by SIGABRT"
    assert "GPUs reported no fault" in job.err and job.record["hardware"] == []
    assert "GPUs reported no fault" in box.call("rankguard", "report").out


@pytest.mark.parametrize(
    ("visible", "counted"),
    [
        ("2, 0", [0, 2]),
        ("GPU-1abc,GPU-3abcdef0-1111-2222-3333-444444444444", [1, 3]),
        ("MIG-2-1", [2]),
        ("MIG-2-2", []),
        ("1,nonsense,2", [1]),
        ("", []),
    ],
)
def test_only_the_jobs_own_gpus_count(box, gpus, visible, counted):
    job = box.start(WAITS, "--each", env={"CUDA_VISIBLE_DEVICES": visible})
    until(lambda: not visible or any("MemoryInfo" in call[-1] for call in gpus.calls()))
    for number in range(4):
        gpus.xid(number, 48, instance=1)
    crash(box, job)
    assert sorted(int(event["device"][4:]) for event in job.record["hardware"]) == counted


def test_nor_does_one_that_only_another_job_uses(box, gpus):
    gpus.put("2.users", f"{os.getpid()} 1000")
    job = running(box, gpus)
    gpus.await_reading(), gpus.xid(2, 31)
    assert crash(box, job) == "killed by SIGABRT"


def test_a_gpu_that_was_lost_before_the_start_is_named(box, gpus):
    gpus.put("1.lost", 1)
    job = box.run("sys.exit(1)", "--each", env={"CUDA_VISIBLE_DEVICES": "GPU-0abc,GPU-1abc"})
    assert f"GPU 1 on {HOST} fell off the bus. {FAULT}" in job.expect(1, "task-failed").err


def test_a_fault_ends_nothing_and_is_said_at_once(box, gpus):
    job = running(box, gpus, source='mark(f"up{me()}"), await_file("go")')
    gpus.xid(0, 48)
    until(lambda: FAULT in job.err, "the warning")
    assert "hardware: GPU 0" in until(lambda: box.call("rankguard", "status").out)
    (box.dir / "go").touch()
    assert job.finish().expect(0).record["hardware"][0]["xid"] == 48


def test_a_stall_has_it_too(box, gpus):
    job = running(box, gpus, "--stall-timeout", "2", "--stall-start-timeout", "1h", source=STALLS)
    gpus.xid(1, 74), (box.dir / "go").touch()
    message = job.finish().expect(123, "stall").record["cause"]["message"]
    assert message.endswith(f"GPU 1 on {HOST} had an NVLink error (Xid 74). {FAULT}")


STALLS = """
    mark(f"up{me()}"), await_file("go"), rankguard.heartbeat(), hang()
    """


def test_the_xid_of_our_own_kill_is_not_the_programs(box, gpus):
    source = """
    signal.signal(signal.SIGTERM, lambda *_: (xid(0, 45), os._exit(143)))
    """
    assert crash(box, running(box, gpus, source=source + WAITS)) == "killed by SIGABRT"


def test_a_driver_that_hangs_from_the_start_holds_nothing_up(box, gpus):
    gpus.put("hang", 1)
    job = box.start('mark(f"up{me()}"), await_file("go")', "--each", "--max-restarts", "1")
    box.marked("up0"), box.marked("up1"), until(gpus.calls)
    assert "0-1" in box.call("rankguard", "status").out
    (box.dir / "go").touch()
    assert not job.finish().expect(0).said


def test_one_that_hangs_later_is_evidence_and_the_restart_goes_ahead(box, gpus):
    job = running(box, gpus, "--max-restarts", "1", source="FIRST or sys.exit()" + WAITS)
    gpus.await_reading(), gpus.put("hang", 1), (box.dir / "go").touch()
    first, _ = job.finish().expect(0).record["attempts"]
    assert f"NVIDIA's driver on {HOST} did not answer." in first["cause"]["message"]


def test_one_process_asks_nvml_and_it_is_neither_an_agent_nor_a_rank(box, gpus):
    job = running(box, gpus, "--bind", "core")
    (asker,) = {int(pid) for pid, _ in gpus.calls()}
    assert asker not in {*box.marked("up0").values(), *box.marked("up1").values()}
    psutil.Process(asker).send_signal(signal.SIGTERM)  # as Slurm would, to every process
    gpus.xid(0, 13)
    assert crash(box, job).endswith(BUG)


def test_a_served_job_has_it_too_and_the_watch_can_be_off(box, gpus):
    source = "rankguard.connect().run(lambda: me() and os.abort())"
    gpus.put("0.repair", 1)
    job = box.run(source, "--watch-hardware", "off").expect(134, "rank-died")
    assert not gpus.calls() and "GPU" not in job.err
    assert FAULT in box.run(source).expect(134, "rank-died").err


def test_doctor_shows_each_gpu(box, gpus):
    gpus.put("1.lost", 1), gpus.put("2.throttling", 0x48), gpus.put("3.repair", 4)
    doctor = box.call("rankguard", "doctor", "--json")
    found = [one for one in json.loads(doctor.out)["findings"] if one["subject"] == "GPU"]
    assert doctor.code == 1 and [(one["level"], one["text"][:40]) for one in found] == [
        ("ok", "GPU 0, Fake H100, GPU-0abcdef0-1111-2222"),
        ("problem", "GPU 1 fell off the bus"),
        ("warning", "GPU 2 is throttled because it is too hot"),
        ("problem", "GPU 3 needs to be drained and reset"),
    ]


def test_nproc_per_node_counts_mig_devices(box, gpus):
    argv = "rankguard", "--nproc-per-node", "gpu", "--each", "true"
    job = box.call(*argv, env={"CUDA_VISIBLE_DEVICES": "MIG-0-1,MIG-0-2,GPU-3"})
    assert job.expect(0).record["ranks"] == 3


@pytest.mark.root
@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"state": "1: DOWN", "phys_state": "2: Polling"}, "went down (its state is DOWN"),
        ({"counters/link_downed": 8}, "went down and came back"),
    ],
)
def test_an_infiniband_port_counts_only_if_it_has_changed(box, change, says):
    def put(port, files):
        for name, text in files.items():
            (path := box.dir / "class/infiniband" / port / name).parent.mkdir(511, True, True)
            path.write_text(f"{text}\n")

    put("mlx5_0/ports/1", {"state": "4: ACTIVE", "phys_state": "5: LinkUp"})
    put("mlx5_0/ports/1", {"counters/link_downed": 7})
    put("mlx5_1/ports/1", {"state": "1: DOWN", "phys_state": "3: Disabled"})
    subprocess.run(["cp", "-a", "/sys/class/net", box.dir / "class"], check=True)
    mount = "unshare", "--mount", "sh", "-c", 'mount --bind class /sys/class && exec "$@"', "sh"
    job = box.spawn(
        [*mount, "rankguard", "--nproc-per-node=2", "--each", "python", box.write(WAITS)]
    )
    box.marked("up0"), box.marked("up1"), put("mlx5_0/ports/1", change)
    assert f"InfiniBand port mlx5_0/1 on {HOST} {says}" in crash(box, job)
    assert len(job.record["hardware"]) == 1
    assert "mlx5_1/1 is DOWN" in box.call(*mount, "rankguard", "doctor").out
