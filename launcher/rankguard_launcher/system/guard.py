"""Every rankguard is two processes, so that a SIGKILL of either still leaves nothing.

The guard is the one that was started. It passes its signals down a pipe and exits with the code of
the worker, which is in a session of its own and does everything else. Both are subreapers. If the
guard dies the worker sees the pipe close; if the worker dies its processes fall to the guard.
"""

import contextlib
import ctypes
import json
import os
import signal
import time
from typing import Any, NoReturn

from rankguard._wire import memfd
from rankguard_launcher.model import codes
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.system import procfs, shm

_SIGSTKFLT = 16
ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
NOTICES = (
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, signal.SIGALRM, signal.SIGVTALRM),
    *(signal.SIGPROF, signal.SIGXCPU, signal.SIGIO, signal.SIGPWR, _SIGSTKFLT),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)
PASSED_ON = (signal.SIGWINCH, signal.SIGURG)  # harmless unless handled, and no reason to stop
WATCHED = (*ENDING, *NOTICES, *PASSED_ON, signal.SIGTSTP, signal.SIGCONT, signal.SIGCHLD)
FROM_SLURM = 0x80  # added to a signal's number in the pipe
_PR_SET_CHILD_SUBREAPER = 36


class Guard:
    """The worker's view of its guard."""

    def __init__(self, signals: int, will: int) -> None:
        self.signals = signals
        self._will = will
        self._wishes: dict[str, Any] = {}

    def bequeath(self, **wishes: Any) -> None:
        """Leave word for the case that we are killed. lead/estate.py carries it out."""
        self._wishes.update(wishes)
        os.pwrite(self._will, json.dumps(self._wishes).encode() + b"\n", 0)


def watched_signals() -> list[int]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signum for signum in WATCHED if not (signum == signal.SIGHUP and under_nohup)]


def split() -> Guard:
    """Fork, and return in the worker. The watched signals must be blocked already."""
    _settle_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit codes would be thrown away
    bystanders = procfs.own_children()  # of a shell that has exec'd us
    reading, writing = os.pipe()
    will = memfd.create("rankguard-will")
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        worker = os.fork()
    except OSError as error:
        raise Refusal(
            f"cannot start a process: {error.strerror}. See ulimit -u.", codes.CANNOT_START
        ) from None
    if worker:
        os.close(reading)
        _stand_guard(worker, writing, will, bystanders)
    os.close(writing)
    os.setsid()
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return Guard(reading, will)


def _settle_streams() -> None:
    """Children are outside the terminal's session, so reading it cannot stop them.

    Nothing would keep a background job from taking the shell's input either, so it gets none.
    """
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:  # a standard stream was closed
        os.set_inheritable(null, True)
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            os.dup2(null, 0)
    os.close(null)


def _stand_guard(worker: int, pipe: int, will: int, bystanders: list[procfs.Process]) -> NoReturn:
    watched = watched_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, watched)
    os.set_blocking(pipe, False)
    os.close(0)  # whoever writes to it must not wait for us
    while True:
        info = signal.sigwaitinfo(watched)
        signum = info.si_signo
        if signum == signal.SIGCHLD:
            if (status := _reap().get(worker)) is not None:
                break
            continue
        from_slurm = procfs.read(info.si_pid, "comm").startswith("slurmstepd")
        with contextlib.suppress(OSError):
            os.write(pipe, bytes([signum | FROM_SLURM * from_slurm]))
        if signum == signal.SIGTSTP and signal.SIGCONT not in signal.sigpending():
            os.kill(os.getpid(), signal.SIGSTOP)
    if os.WIFEXITED(status):
        os._exit(os.WEXITSTATUS(status))
    wishes = json.loads(os.pread(will, 1 << 20, 0).partition(b"\n")[0] or b"{}")
    _mop_up({process.key for process in bystanders}, wishes)
    from rankguard_launcher.sinks import leftover_record

    os._exit(leftover_record.settle(wishes, os.WTERMSIG(status)))


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[exited[0]] = exited[1]
    return statuses


def _mop_up(bystanders: set[tuple[int, int]], wishes: dict[str, Any]) -> None:
    """End what the worker left. Supervisors under a launcher get time to do so themselves."""
    kill_at = time.monotonic() + wishes.get("patience", 0)
    files = set(wishes.get("shared_memory", ()))
    while time.monotonic() < kill_at + 1:
        _reap()
        roots = [c for c in procfs.own_children() if c.key not in bystanders]
        if not roots:
            break
        if time.monotonic() >= kill_at:
            processes = procfs.with_descendants(roots)
            files |= shm.files_of(processes)
            for process in processes:
                process.send(signal.SIGKILL)
        signal.sigtimedwait([signal.SIGCHLD], 0.1)
    shm.remove(files)
