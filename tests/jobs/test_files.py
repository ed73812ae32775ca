"""We delete or replace only what we wrote, and no file system of ours can hold a job up."""

import json
import os
import signal
import socket
import subprocess

import psutil
import pytest

from harness import AS_TYPED, PROGRAMS, ROOT, until
from rankguard._hook import _rankguard_notes
from rankguard_launcher.sinks import pruning, store, termination
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import files

RECORD = json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}


def old_records(folder, count):
    """As the first release wrote them. Returns their ids, oldest first."""
    folder.mkdir(parents=True)
    ids = [f"20200101-{number:06}-000abcdef" for number in range(count)]
    for job_id in ids:
        (folder / f"{job_id}.json").write_text(json.dumps(RECORD | {"id": job_id}))
    return ids


def call(box, *argv, env=None, **options):
    return box.call("rankguard", *argv, env=AS_TYPED | (env or {}), **options)


# Pruning


def test_old_records_are_pruned_but_not_a_running_jobs_nor_the_users_files(box):
    folder = box.dir / "mine/jobs"
    ids = old_records(folder, store.KEPT + 5)
    (folder / f"{ids[1]}.ticket").touch()
    theirs = {f"{number}.json" for number in range(1500, 2700)}
    for name in theirs:
        (folder / name).write_text('{"loss": 1}')
    wait = f"while test -e {folder}/{ids[5]}.json; do sleep 0.05; done"
    assert call(box, "--state-dir", "mine", "sh", "-c", wait).code == 0
    left = {path.name for path in folder.glob("*.json")}
    kept = sorted(name.removesuffix(".json") for name in left - theirs)
    assert theirs < left and len(kept) == store.KEPT + 1 and kept[:2] == [ids[1], ids[6]]
    listing = call(box, "status", "--state-dir", "mine").out
    assert len(listing.splitlines()) == 11 and kept[-1] in listing


def test_pruning_needs_proof_for_each_file_and_follows_no_link(tmp_path, monkeypatch):
    folder, data = tmp_path / "jobs", tmp_path / "data"
    whole, mixed, linked, foreign, copied, alias, pipe, newest = old_records(folder, 8)
    for dumps in data, folder / f"{whole}.flight", folder / f"{mixed}.flight":
        dumps.mkdir(), (dumps / "rank_0").touch()
    for suffix in store.TRACE, store.STACKS, store.TICKET, store.HOOK:
        (folder / (whole + suffix)).touch(), os.utime(folder / (whole + suffix), (0, 0))
    (folder / f"{mixed}.flight/notes").touch(), (folder / f"{mixed}.notes").touch()
    (folder / f"{linked}.flight").symlink_to(data)
    (folder / f"{foreign}.json").write_text("{}"), (folder / f"{foreign}.trace").touch()
    (folder / f"{copied}.json").write_text(json.dumps(RECORD))
    (folder / f"{alias}.json").rename(data / "kept.json")
    (folder / f"{alias}.json").symlink_to(data / "kept.json")
    (folder / f"{pipe}.json").unlink(), os.mkfifo(folder / f"{pipe}.json")
    monkeypatch.setattr(store, "KEPT", 1)
    list(pruning.steps(tmp_path))
    assert {
        str(path.relative_to(folder)) for path in (*folder.iterdir(), *folder.glob("*/n*"))
    } == {
        *(f"{job_id}.json" for job_id in (foreign, copied, alias, pipe, newest)),
        *(f"{mixed}.flight", f"{mixed}.flight/notes", f"{mixed}.notes"),
        *(f"{linked}.flight", f"{foreign}.trace"),
    }
    assert sorted(os.listdir(data)) == ["kept.json", "rank_0"]


# Paths that the user names


@pytest.mark.parametrize(
    "line",
    [
        "rankguard --report /dev/stdout $JOB",
        "rankguard --report log $JOB",
        "rankguard --report /dev/fd/7 $JOB 7>&1",
        pytest.param("rankguard --report /dev/stderr $JOB 2>&1 | cat", marks=pytest.mark.repeat),
        pytest.param("mpiexec -n 1 rankguard --report /dev/stdout $JOB", marks=pytest.mark.repeat),
    ],
)
def test_a_report_to_the_jobs_log_comes_after_its_output(box, line):
    script = f"exec >log; echo before; {line}; echo after"
    job = box.call("sh", "-c", script, env=AS_TYPED | {"JOB": "echo during"})
    before, during, *record, after = (box.dir / "log").read_text().splitlines()
    assert (before, during, after, job.err) == ("before", "during", "after", "")
    assert json.loads("".join(record)) == job.record and job.record["status"] == "FINISHED"


def test_a_hook_gets_a_record_that_it_can_read_though_the_report_is_a_stream(box):
    flags = "--report", "/dev/stdout", "--metrics", "/dev/stderr"
    job = call(box, *flags, "--on-exit", 'cp "$RANKGUARD_RECORD" copy', "false")
    assert json.loads((box.dir / "copy").read_text()) == json.loads(job.out) == job.record
    assert job.err.count("\nrankguard_exit_code{") == 1 and "job FAILED" in job.err


def test_the_users_files_are_not_replaced_even_if_the_program_writes_them_later(box):
    (box.dir / "train.py").write_text("mine\n"), (box.dir / "link").symlink_to("train.py")
    script = "until grep -qs 'ranks.: 1' out.json; do sleep 0.02; done; echo '{}' >out.json"
    job = call(box, "--metrics", "link", "--report", "out.json", "sh", "-c", script).expect(0)
    assert [(box.dir / name).read_text() for name in ("link", "out.json")] == ["mine\n", "{}\n"]
    assert len(job.said) == 2 and all("did not write" in line for line in job.said)


def test_the_guard_of_a_killed_hub_keeps_the_log_too(box):
    flags = "--each", "--report", "/dev/stdout", "--term-grace", "0.1"
    job = box.start("print('mine', flush=True), mark('up'), hang()", *flags, form="alone")
    box.marked("up"), until(lambda: box.records() and job.out)
    psutil.Process(job.process.pid).children()[0].kill()
    first, *record = job.finish().expect(122, "node-lost").out.splitlines()
    assert first == "mine" and json.loads("".join(record)) == job.record


def test_an_earlier_report_is_replaced_through_its_link_and_stays_private(tmp_path):
    (real := tmp_path / "real").write_text(json.dumps(RECORD)), real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    store.save(store.destination(str(link)), RECORD | {"id": "new"})
    assert link.is_symlink() and json.loads(real.read_text())["id"] == "new"
    assert real.stat().st_mode & 0o777 == 0o600


def test_an_empty_file_may_be_a_log_that_another_process_holds(tmp_path):
    with open(tmp_path / "log", "ab", buffering=0) as log:
        report = store.destination(log.name)
        report.write("first\n", is_last=False), log.write(b"output\n")
        report.write("last\n", is_last=True), report.write("amended\n", is_last=True)
    assert (tmp_path / "log").read_text() == "output\nlast\n"


def test_a_named_pipe_gets_the_last_text_and_a_descriptor_of_our_own_gets_nothing(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        store.destination(str(pipe)).write("first", is_last=False)
        store.destination(str(pipe)).write("last", is_last=True)
        assert reader.read() == "last" and pipe.is_fifo()
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"), pytest.raises(OSError, match="was not given"):
        store.destination(f"/dev/fd/{writing}").write("last", is_last=True)


def test_a_report_reaches_a_standard_output_that_is_a_socket(box):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        job = call(box, "--report", "/dev/stdout", "true", stdout=theirs)
        assert json.loads(ours.recv(1 << 20)) == job.record


def test_an_error_file_replaces_only_an_error_file(tmp_path):
    (theirs := tmp_path / "theirs").write_text("mine")
    for path in theirs, tmp_path / "error.json":
        termination.write_error_file(str(path), 3, "one")
        termination.write_error_file(str(path), 4, "two")
    assert (
        json.loads(files.read(path))["message"]["errorCode"] == 4 and theirs.read_text() == "mine"
    )


def test_a_ticket_replaces_and_removes_only_a_ticket(tmp_path):
    (theirs := tmp_path / "theirs").write_text("mine")
    ours, ticket = str(tmp_path / "ours"), tickets.issue({}, b"key")
    with pytest.raises(FileExistsError):
        tickets.publish(str(theirs), ticket)
    tickets.publish(ours, ticket), tickets.publish(ours, ticket)
    tickets.withdraw(ours), tickets.withdraw(str(theirs))
    assert os.listdir(tmp_path) == ["theirs"] and theirs.read_text() == "mine"


# File systems that are slow, or hang


def test_a_program_waits_only_once_for_a_note_of_its_run(tmp_path, monkeypatch):
    monkeypatch.setattr(_rankguard_notes, "_WAIT", 0.01)
    os.mkfifo(hung := tmp_path / "hung")
    _rankguard_notes.add(str(hung), 1), _rankguard_notes.add(str(tmp_path / "later"), 2)
    assert hung.read_text() == "1\n" and not (tmp_path / "later").exists()


@pytest.fixture(scope="session")
def slow(tmp_path_factory):
    """The variables with which the state folder is on the file server of slow_files.c."""
    library = tmp_path_factory.mktemp("slow") / "slow_files.so"
    argv = ["gcc", "-shared", "-fPIC", "-w", PROGRAMS / "slow_files.c", "-o", library, "-ldl"]
    subprocess.run(argv, check=True)
    return AS_TYPED | {"LD_PRELOAD": str(library), "SLOW_PATH": "/state/rankguard"}


@pytest.mark.parametrize("ending", ["timeout", "TERM"])
@pytest.mark.tools
def test_inside_a_launcher_a_state_folder_that_hangs_leaves_the_timeout_and_term(box, slow, ending):
    """At each step of the ranks' meeting. These jobs only wait, so they run side by side."""
    ways = [
        ("0", "/", []),
        ("0", "launches/slurm", []),
        ("1", "launches/slurm", []),
        ("0", "launches/slurm", ["--nnodes", "2"]),
        ("1", "launches/slurm", ["--nnodes", "2"]),
        ("1", "/key", ["--rdzv-endpoint", "127.0.0.1:1"]),
    ]
    timeout, jobs = "1" if ending == "timeout" else "1h", []
    for number, (rank, hung, flags) in enumerate(ways):
        env = slow | STEP | {"SLURM_PROCID": rank, "HUNG_PATH": hung}
        argv = ["rankguard", "--startup-timeout", timeout, *flags, "touch", "ran"]
        jobs.append(box.spawn(argv, env))
        until(lambda n=number: box.has("hung") and (box.dir / "hung").stat().st_size > n)
    for job in jobs if ending == "TERM" else ():
        job.signal(signal.SIGTERM)
    assert [job.finish().code for job in jobs] == [124 if ending == "timeout" else 143] * len(ways)
    assert not box.has("ran")


@pytest.mark.parametrize("is_hub_killed", [False, True])
@pytest.mark.tools
def test_a_state_folder_that_hangs_costs_neither_the_job_nor_its_report(box, slow, is_hub_killed):
    script = "touch up; " + ("sleep 999" if is_hub_killed else "true")
    argv = ["rankguard", "--report", "r.json", "--term-grace", "0.1", "sh", "-c", script]
    job = box.spawn(argv, slow | {"HUNG_PATH": "/"})
    until(lambda: box.has("up") and box.has("r.json"))
    if is_hub_killed:
        psutil.Process(job.process.pid).children()[0].kill()
    code = job.finish().code
    assert code == json.loads((box.dir / "r.json").read_text())["exit_code"] == 122 * is_hub_killed
    assert box.has("hung") and (is_hub_killed or "does not answer" in job.err)


@pytest.mark.tools
def test_old_records_on_a_slow_file_system_hold_up_neither_the_record_nor_status(box, slow):
    folder = box.dir / "state/rankguard/jobs"
    ids = old_records(folder, 2000)
    job = call(box, "--report", "r.json", "true", env=slow | {"SLOW_MICROSECONDS": "10000"})
    assert job.expect(0).record == json.loads((box.dir / "r.json").read_text()) and not job.err
    running = folder / f"{ids[1500]}.json"
    running.write_text(json.dumps(RECORD | {"status": "RUNNING", "finished_at": None}))
    running.with_suffix(".ticket").touch()
    for verb in "status", "stop", "report":
        (box.dir / "calls").unlink()
        answer = call(box, verb, env=slow)
        assert (job.record["id"] if verb == "report" else ids[1500]) in answer.out + answer.err
        assert 0 < (box.dir / "calls").stat().st_size < 100
