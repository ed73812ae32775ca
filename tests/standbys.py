"""Jobs with --warm whose first attempt fails once every rank has a standby that is waiting."""

import contextlib
import os
import platform
import textwrap
from pathlib import Path

import psutil

from harness import AS_TYPED, until

WARM = ("--max-restarts", "1", "--warm")
FAIL_ONCE = """
import os, time
if os.environ["RANKGUARD_ATTEMPT"] == "1":
    open(f"up.{os.getpid()}", "w").close()
    while not os.path.exists("go"): time.sleep(0.01)
    raise SystemExit(3)
"""
_RECVMSG = {"x86_64": "47", "aarch64": "212"}.get(platform.machine())


def install(box, **libraries):
    (folder := box.dir / "site-packages").mkdir(exist_ok=True)
    for name, text in libraries.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))


def start(box, source, *flags, n=1, command=("python", "job.py"), env=None, **options):
    """Returns once the first attempt has come to FAIL_ONCE in `source`."""
    install(box)
    (box.dir / "job.py").write_text(textwrap.dedent(source).replace("FAIL_ONCE", FAIL_ONCE))
    env = AS_TYPED | {"PYTHONPATH": str(box.dir / "site-packages")} | (env or {})
    job = box.start(None, *WARM, *flags, n=n, command=command, env=env, **options)
    until(lambda: len(list(box.dir.glob("up.*"))) == n or job.process.poll() is not None)
    assert job.process.poll() is None, job.err
    return job


def of(job, attempt=2):
    """The processes that have been started for that attempt."""
    found = []
    for process in job.survivors():
        with contextlib.suppress(psutil.Error):
            is_next = process.environ().get("RANKGUARD_ATTEMPT") == str(attempt)
            if is_next and "_rankguard_torch" not in "".join(process.cmdline()):
                found.append(process)
    return found


def hurry(job):
    """On a busy machine, idle priority gets no turn."""
    for process in job.survivors():
        with contextlib.suppress(OSError):
            os.sched_setscheduler(process.pid, os.SCHED_OTHER, os.sched_param(0))


def waiting(job, n=1, attempt=2, meanwhile=lambda: None):
    """Returns the standbys, once they have loaded all that they will."""

    def all_waiting():
        found = []
        hurry(job), meanwhile()
        for process in of(job, attempt):
            with contextlib.suppress(OSError, psutil.Error):
                if _is_waiting(process) and _is_idle(process.parent()) and _is_waiting(process):
                    found.append(process)
        assert "has no effect" not in job.err, job.err
        return len(found) == n and found

    return until(all_waiting, "the standbys")


def _is_waiting(standby):
    return Path(f"/proc/{standby.pid}/syscall").read_text().split()[0] == _RECVMSG


def _is_idle(supervisor):
    """Then it has heard the standby, and has sent any order that follows."""
    return supervisor.status() == psutil.STATUS_SLEEPING


def restart(job):
    (job.box.dir / "go").touch()
    return job.finish().expect(0)


def run(box, source, *flags, n=1, meanwhile=lambda: None, **options):
    job = start(box, source, *flags, n=n, **options)
    waiting(job, n)
    meanwhile()
    return restart(job)


def cold_because(job):
    attempt = job.record["attempts"][1]
    assert attempt["warm"] == (attempt["cold_because"] is None)
    return attempt["cold_because"]
