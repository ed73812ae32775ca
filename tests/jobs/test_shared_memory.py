"""What is removed from /dev/shm, and above all what is not."""

import json
import os
import signal

import psutil
import pytest

from harness import PATIENCE

USE = """
    import mmap
    def use(name, mode=0o644):
        fd = os.open("/dev/shm/" + name, os.O_RDWR | os.O_CREAT, mode)
        os.ftruncate(fd, 4096)
        maps.append(mmap.mmap(fd, 4096))
        maps[-1][:4] = b"data"
        os.close(fd)
    maps = []
    """
USERS = [
    *("torch_cache.bin", "torch_4121_77_0", "mpich_results.bin", "mpich_shm_results", "12:00:30"),
    *("nccl-notes.txt", "nccl-output", "sm_segment.npy", "ucx_shm_posix_old", "open_mpi.log"),
    *("psm2_shm.bak", "Intel_MPI_timings", "osc_sm.csv", "nccl-a1B2c3.log", "torch_data/train.bin"),
    *("mpich_shm_1f_0/mpich_shm_1f_1", "sm_segment.a/b.0.1f.0"),
]
LIBRARIES = [
    *("mpich_shm_ea1d3abc_0", "mpich_vci_ea1d3abc_0", "mpich_shar_tmpRW40aI", "Intel_MPI_pPjbqK"),
    *("sm_segment.n1.site.0.edfa0001.1", "vader_segment.n1.0.257f0001.0", "osc_sm.n1.257f0001.0.3"),
    *("osc_rdma.n1.257f0001.3", "ucx_shm_posix_302f236d", "psm2_shm.00000000000030b020"),
    *("nccl-vzIpS6", "nccl-shm-recv-5d1c9e-0-1-0", f"4121:{os.getuid()}:0"),
]


@pytest.fixture
def shm(box):
    if not box.shm:
        pytest.skip("a private /dev/shm needs root, or user namespaces")
    return box.shm


def left_by(job):
    """The files that are there after it, which are then cleared away for `finish`."""
    job.process.wait(PATIENCE)
    paths = sorted(job.box.shm.rglob("*"), reverse=True)
    files = {str(path.relative_to(job.box.shm)) for path in paths if not path.is_dir()}
    for path in paths:
        path.rmdir() if path.is_dir() else path.unlink()
    return files


@pytest.mark.parametrize("code", [0, 3])
def test_the_users_files_stay_whatever_their_names_begin_with(box, shm, code):
    older = ["torch_data/train.bin", "nccl-a1B2c3", "mpich_shm_1e_0"]
    (shm / "torch_data").mkdir()
    for name in older:
        (shm / name).write_text("from before the job")
    source = f"""{USE}
    for name in {USERS + older}:
        os.makedirs(os.path.dirname("/dev/shm/" + name), exist_ok=True), use(name)
    from mpi4py import MPI
    barrier()
    if {code}: hang() if me() else os._exit({code})
    """
    job = box.start(source, "--each")
    assert left_by(job) == {*USERS, *older}
    job.finish().expect(code, "task-failed" if code else None)


def test_each_librarys_files_go_though_ranks_share_them_and_end_together(box, shm):
    source = f"""{USE}
    for name in {LIBRARIES}: use(name)
    use("nccl-qwerty", 0o600), mark(f"up{{me()}}")
    await_file("up1", "up2", "up3"), hang() if me() else os.kill(os.getpid(), 9)
    """
    box.run(source, "--each", n=4, form="inside").expect(137, "task-failed")


@pytest.mark.parametrize(("ending", "code", "kind"), [(9, 137, "task-failed"), (15, 143, "signal")])
def test_a_file_goes_though_it_was_mapped_long_after_the_last_word_to_the_launcher(
    box, shm, ending, code, kind
):
    """As on a busy host. No rank is alive at the end, so only an earlier look can have seen it."""
    source = f"""{USE}
    line = int(os.environ["PMI_FD"])
    os.write(line, b"cmd=init pmi_version=1 pmi_subversion=1\\n"), os.read(line, 999)
    time.sleep(0.5), use("nccl-vzIpS6"), time.sleep(5), mark("up"), hang()
    """
    job = box.start(source, "--each", n=1, form="front")
    rank = box.marked("up")
    os.kill(rank["pid"], ending) if ending == 9 else job.signal(ending)
    assert not left_by(job)
    job.finish().expect(code, kind)


def test_libfabrics_files_go_after_a_kill(box, shm):
    source = """
        from mpi4py import MPI
        barrier()
        print(f"{os.getpid()}:{os.getuid()}:0" in os.listdir("/dev/shm"), flush=True), barrier()
        hang() if me() else os.kill(os.getpid(), 9)
        """
    env = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "shm", "MPIR_CVAR_NOLOCAL": "1"}
    assert box.run(source, "--each", env=env).expect(137, "task-failed").out.count("True") == 2


@pytest.mark.parametrize(("victim", "code"), [("pid", 137), ("agent", 122)])
def test_a_file_goes_though_it_is_still_in_use_at_the_first_look(box, shm, victim, code):
    """As when `ps` reads of a dying rank. Here our look breaks a lease, which ends its holder."""
    source = f"""{USE}
    use("mpich_shm_1f_0"), barrier()
    maps.clear(), mark("up"), hang()
    """
    holding = """
        import fcntl
        file = open("/dev/shm/mpich_shm_1f_0")
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK), mark("held"), hang()
        """
    job = box.start(source, "--each", n=1, form="inside")
    rank = box.marked("up")
    holder = box.spawn(["python", box.write(holding, "holder.py")])
    box.marked("held")
    os.kill(rank[victim], signal.SIGKILL)
    assert holder.process.wait(PATIENCE) == -signal.SIGIO
    assert job.finish().code == code


def test_the_guard_removes_the_files_if_nobody_else_can(box, shm):
    source = f"""{USE}
    use("mpich_shm_1f_0"), mark("up"), hang()
    """
    job = box.start(source, "--each", "--term-grace", "0.2", n=1)
    os.kill(box.marked("up")["agent"], signal.SIGSTOP)
    psutil.Process(job.process.pid).children()[0].kill()
    job.finish().expect(122, "node-lost")


def test_another_jobs_files_stay_while_it_runs(mpi, shm):
    failing = mpi.start('mark("up"), await_file("fail"), os._exit(3)', "--each", form="alone")
    mpi.marked("up")
    source = 'barrier(), mark(f"in{me()}"), await_file("go"), barrier()'
    other = mpi.start(None, "--each", command=["python", mpi.write(source, "other.py")])
    mpi.marked("in0"), mpi.marked("in1")
    files = set(shm.iterdir())
    (mpi.dir / "fail").touch()
    assert failing.finish().code == 3 and files and set(shm.iterdir()) == files
    (mpi.dir / "go").touch()
    assert other.finish().code == 0


@pytest.mark.parametrize("cut_short", [True, False])
@pytest.mark.root
def test_what_may_not_be_ours_is_left_and_named(box, shm, cut_short):
    source = f"""{USE}
    import json
    from rankguard_launcher.system import procfs, shm
    use("nccl-output"), use("nccl-sEEn01"), use("nccl-oTHer1")
    os.chown("/dev/shm/nccl-oTHer1", 1, 1)
    seen = shm.files_of([procfs.find(os.getpid())])
    use("nccl-uNSeen"), use("mpich_shm_1f_0"), use("data")
    open("/dev/shm/mpich_shm_2f_0", "w").close()
    os.symlink("data", "/dev/shm/mpich_shm_3f_0"), os.mkfifo("/dev/shm/mpich_shm_4f_0")
    maps.clear(), use("mpich_shm_5f_0")
    print(json.dumps(shm.remove(seen, {cut_short})))
    """
    job = box.spawn(["python", box.write(source)])
    in_doubt = {"nccl-output", "nccl-uNSeen", "mpich_shm_2f_0"}
    in_doubt |= set() if cut_short else {"mpich_shm_1f_0"}
    others = {"data", "nccl-oTHer1", "mpich_shm_3f_0", "mpich_shm_4f_0", "mpich_shm_5f_0"}
    assert left_by(job) == in_doubt | others
    assert set(map(os.path.basename, json.loads(job.finish().out))) == in_doubt


def test_a_healthy_job_leaves_what_another_job_left_meanwhile(box, shm):
    job = box.start('barrier(), mark(f"up{me()}"), await_file("go")', "--each")
    box.marked("up0")
    (shm / "mpich_shm_1f_0").write_text("of a job that has crashed")
    (box.dir / "go").touch()
    assert left_by(job) == {"mpich_shm_1f_0"}
    job.finish().expect(0)
