"""Every rankguard is two processes, so that a SIGKILL of either still leaves nothing.

The guard is the one that was started. It passes its signals down a pipe and exits with the code of
the worker, which is out of its process group and does everything else. Both are subreapers. If the
guard dies the worker sees the pipe close; if the worker dies its processes fall to the guard.
"""

import contextlib
import ctypes
import json
import os
import signal
import termios
import time
from collections.abc import Callable
from typing import Any, NoReturn

from rankguard._wire import memfd
from rankguard_launcher.model import codes
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.system import forks, procfs, pump, shm

_SIGSTKFLT, _SI_KERNEL = 16, 0x80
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
_prctl = ctypes.CDLL(None).prctl
AfterKill = Callable[[dict[str, Any], int], int]  # the notes and the signal, to an exit code


class Guard:
    """The worker's view of its guard."""

    def __init__(self, signals: int, file: int, closed_streams: list[int]) -> None:
        self.signals = signals
        self.closed_streams = closed_streams  # when we started. They are /dev/null now
        self._file = file
        self._notes: dict[str, Any] = {}

    def note(self, **notes: Any) -> None:
        """What the guard must know once we have exited, or have been killed."""
        self._notes.update(notes)
        os.pwrite(self._file, json.dumps(self._notes).encode() + b"\n", 0)

    def adopt(self, main: Callable[[], NoReturn], keep: list[int]) -> None:
        """Start a process that outlives us as the guard's child. The guard waits for it to exit."""
        _prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        try:
            if not (middle := os.fork()):
                try:
                    pid = forks.start(main, keep, streams=False)
                    self.note(companions=[*self._notes.get("companions", ()), pid])
                finally:
                    os._exit(0)
            os.waitpid(middle, 0)
            self._notes = _read(self._file)
        finally:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _read(file: int) -> Any:
    return json.loads(os.pread(file, 1 << 20, 0).partition(b"\n")[0] or b"{}")


def split(after_kill: AfterKill, ranks_have_terminal: bool) -> Guard:
    """Fork, and return in the worker. The watched signals must be blocked already.

    With `ranks_have_terminal`, the worker stays in our session, where /dev/tty can be opened. It
    is in the background there, so the guard reads the terminal for it.
    """
    closed = _settle_streams()
    stays = ranks_have_terminal and _can_write_from_background()
    typed = os.pipe() if stays and os.isatty(0) else None
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit codes would be thrown away
    bystanders = procfs.own_children()  # of a shell that has exec'd us
    reading, writing = os.pipe()
    file = memfd.create("rankguard-notes")
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        worker = os.fork()
    except OSError as error:
        raise Refusal(
            f"cannot start a process: {error.strerror}. See ulimit -u.", codes.CANNOT_START
        ) from None
    if worker:
        os.close(reading)
        if typed:
            os.close(typed[0])
            pump.start(os.dup(0), typed[1])
        status, had_ctrl_c = _await_worker(worker, writing)
        code = _finish(status, _read(file), bystanders, after_kill)
        if had_ctrl_c and code == 128 + signal.SIGINT:
            _die_of_ctrl_c()
        os._exit(code)
    os.close(writing)
    if typed:
        os.dup2(typed[0], 0)
        for end in typed:
            os.close(end)
    os.setpgid(0, 0) if stays else os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return Guard(reading, file, closed)


def _can_write_from_background() -> bool:
    """False if we have no terminal."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return not termios.tcgetattr(terminal)[3] & termios.TOSTOP
    return False


def _settle_streams() -> list[int]:
    """Children are outside the terminal's session, so reading it cannot stop them.

    Nothing would keep a background job from taking the shell's input either, so it gets none.
    Returns the standard streams that were closed.
    """
    closed = []
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
        closed.append(null)
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            os.dup2(null, 0)
    os.close(null)
    return closed


def _die_of_ctrl_c() -> None:
    """A shell stops its script or loop only if the command has died of the signal."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.raise_signal(signal.SIGINT)


def _await_worker(worker: int, pipe: int) -> tuple[int, bool]:
    """Returns its status, and whether the terminal has sent us INT."""
    had_ctrl_c = False
    signal.pthread_sigmask(signal.SIG_SETMASK, WATCHED)  # one that is blocked waits, if ignored too
    os.set_blocking(pipe, False)
    os.close(0)  # whoever writes to it must not wait for us
    while True:
        info = signal.sigwaitinfo(WATCHED)
        signum = info.si_signo
        if signum == signal.SIGCHLD:
            if (status := _reap().get(worker)) is not None:
                return status, had_ctrl_c
            continue
        had_ctrl_c |= signum == signal.SIGINT and info.si_code == _SI_KERNEL
        from_slurm = procfs.read(info.si_pid, "comm").startswith("slurmstepd")
        with contextlib.suppress(OSError):
            os.write(pipe, bytes([signum | FROM_SLURM * from_slurm]))
        stops = signum == signal.SIGTSTP and signum not in forks.IGNORED
        if stops and signal.SIGCONT not in signal.sigpending():
            os.kill(os.getpid(), signal.SIGSTOP)


def _finish(
    status: int, notes: dict[str, Any], bystanders: list[procfs.Process], after_kill: AfterKill
) -> int:
    companions = list(filter(None, map(procfs.find, notes.get("companions", ()))))
    companions = [process for process in companions if process.parent == os.getpid()]
    if os.WIFEXITED(status):
        code = os.WEXITSTATUS(status)
    else:
        _mop_up({process.key for process in bystanders + companions}, notes)
        code = after_kill(notes, os.WTERMSIG(status))
    for companion in companions:
        while companion.is_alive():
            companion.send(signal.SIGCONT)
            signal.sigtimedwait([signal.SIGCHLD], 1)
        _reap()
    return code


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[exited[0]] = exited[1]
    return statuses


def _mop_up(bystanders: set[tuple[int, int]], notes: dict[str, Any]) -> None:
    """End what the worker left. Supervisors under a launcher get time to do so themselves."""
    kill_at = time.monotonic() + notes.get("patience", 0)
    files = set(notes.get("shared_memory", ()))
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
    shm.remove_once_free(files)
