"""A process that holds a GPU takes seconds to die, and the next attempt needs that GPU."""

import os
import subprocess
from pathlib import Path

import pytest

from fake_gpus import IN_A_RANK
from harness import PROGRAMS, until

# The kernel needs seconds to take these mappings down, as it does a GPU's pinned memory.
HEAVY = """
    import mmap, threading
    def grow_heavy(threads=0):
        os.ftruncate(file := os.memfd_create("ballast"), 128 << 20)
        libc = __import__("ctypes").CDLL(None)
        for _ in range(2000): libc.mmap(None, 128 << 20, 1, 0x8001, file, 0)
        native_threads(threads)
    def is_there(pid): return os.path.exists(f"/proc/{pid}")
    """
# No setting shortens the minute.
IMPATIENT = """
    from rankguard_launcher import entry
    from rankguard_launcher.rules.ending import ending
    ending.DEATH_WAIT = 3
    entry.main()
    """
FLAGS = "--each", "--max-restarts", "1", "--term-grace", "0.2"


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize(
    ("threads", "more"), [pytest.param(0, (), marks=pytest.mark.repeat), (30, ("--warm",))]
)
def test_the_restart_comes_once_every_thread_has_gone(box, threads, more):
    source = f"""
    if os.environ["RANKGUARD_ATTEMPT"] == "2":
        sys.exit(9 * is_there(__import__("json").load(open("heavy"))["pid"]))
    if me() == 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN), grow_heavy({threads}), mark("heavy"), hang()
    await_file("heavy"), sys.exit(7)
    """
    job = box.run(HEAVY + source, *FLAGS, *more).expect(0)
    assert [one["exit_code"] for one in job.record["attempts"]] == [7, 0]
    assert job.record["left_running"] == [] and "never started" not in job.err


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.long
def test_a_rank_that_is_slow_to_die_is_blamed_before_its_victim(box):
    source = """
    if me() == 1: grow_heavy(3), mark("heavy"), os.kill(os.getpid(), 9)
    await_file("heavy"), time.sleep(0.05), sys.exit("NCCL error: unhandled system error")
    """
    job = box.run(HEAVY + source, "--each").expect(137, "task-failed", rank=1)
    assert job.record["left_running"] == []


@pytest.mark.root
@pytest.mark.tools
def test_one_that_never_dies_costs_its_host_and_is_named(box):
    built = box.dir / "unkillable"
    subprocess.run(["gcc", "-o", built, PROGRAMS / "unkillable.c"], check=True)
    with subprocess.Popen([built, "trap"], cwd=box.dir, stdin=-1, stdout=-1) as holder:
        assert holder.stdout.readline() == b"ready\n"
        source = f"""
        if me() == 1: mark("up"), os.execv("{built}", ["unkillable", "enter", "{holder.pid}"])
        await_file("trapped"), sys.exit(7)
        """
        argv = "python", box.write(IMPATIENT, "impatient.py"), "--nproc-per-node=2", *FLAGS
        job = box.spawn([*argv, "python", box.write(source)])
        assert job.process.wait(60) == 7, job.err
        pid = box.marked("up")["pid"]
        assert Path(f"/proc/{pid}").exists() and len(job.record["attempts"]) == 1
    assert f"pid {pid} (unkillable) had not exited 3 s after SIGKILL" in job.record["no_restart"]
    assert job.record["left_running"] == [f"pid {pid} (unkillable) on {os.uname().nodename}"]
    job.finish(linger=10)


HOLDS_MEMORY = """
    if not FIRST: sys.exit(9 * os.path.exists("gpus/0.memory"))
    if me() == 0: await_file("go"), put("0.memory", 40 << 30), {owner}, mark("held"), sys.exit(7)
    hang()
    """
LISTED, UNOWNED = 'put("0.users", f"{os.getpid()} {40 << 30}")', "None"


def holding(box, gpus, owner, command=("rankguard",)):
    source = box.write(IN_A_RANK + HOLDS_MEMORY.format(owner=owner))
    job = box.spawn([*command, "--nproc-per-node=2", *FLAGS, "python", source])
    gpus.await_reading(), (box.dir / "go").touch()
    return job


@pytest.mark.parametrize("owner", [LISTED, UNOWNED], ids=["listed", "unowned"])
def test_the_restart_waits_for_the_gpus_memory(box, gpus, owner):
    job = holding(box, gpus, owner)
    until(lambda: "GPU 0 still has 40960 MiB of the job's memory" in job.err, "the wait")
    for name in "0.memory", "0.users":
        (gpus.dir / name).unlink(missing_ok=True)
    assert len(job.finish().expect(0).record["attempts"]) == 2


def test_but_not_for_another_jobs(box, gpus):
    job = holding(box, gpus, f'put("0.users", "{os.getpid()} {40 << 30}")')
    assert "still has" not in job.finish().expect(9, "task-failed").err


@pytest.mark.parametrize(("owner", "code"), [(LISTED, 7), (UNOWNED, 9)], ids=["listed", "unowned"])
def test_memory_that_stays_costs_the_host_if_it_is_surely_ours(box, gpus, owner, code):
    job = holding(box, gpus, owner, ("python", box.write(IMPATIENT, "impatient.py")))
    job.finish().expect(code, "task-failed")
    assert ("cannot be used (GPU 0 still has" if code == 7 else "goes ahead") in job.err


def test_a_stop_ends_the_wait(box, gpus):
    job = holding(box, gpus, LISTED)
    until(lambda: "still has" in job.err, "the wait")
    job.signal(15)
    assert len(job.finish(patience=30).expect(7, "task-failed").record["attempts"]) == 1


def in_own_proc(box, setup, *argv):
    return box.spawn(["unshare", "--mount", "sh", "-c", f'{setup} && exec "$@"', "sh", *argv])


@pytest.mark.root
def test_a_rank_that_proc_hides_is_ended_and_its_exit_is_seen(box):
    source = """
    import ctypes
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0), mark(f"up{me()}"), await_file("up0", "up1", "up2")
    signal.signal(signal.SIGTERM, signal.SIG_IGN if me() == 2 else signal.SIG_DFL)
    time.sleep(0.5), os._exit(7) if me() == 1 else hang()
    """
    # Root sees through hidepid, unless it lacks the capability and is in no exempt group.
    blind = "setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"
    argv = *blind, "rankguard", "-n3", *FLAGS[:1], *FLAGS[3:], "python", box.write(source)
    job = in_own_proc(box, "mount -t proc -o hidepid=2,gid=4242 proc /proc", *argv).finish()
    assert "ranks 0,2 ended by rankguard" in job.expect(7, "task-failed", rank=1).err


@pytest.mark.root
def test_a_kernel_with_no_boot_id_runs_a_job(box):
    source = box.write("print(rankguard.connect().run(me))")
    hide = "mount -t tmpfs none /proc/sys/kernel/random"
    job = in_own_proc(box, hide, "rankguard", "-n2", "python", source).finish()
    assert job.expect(0).out.endswith("[0, 1]\n")  # after UCX has missed it too
