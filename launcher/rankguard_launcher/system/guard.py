"""A rankguard that starts the job's launcher or its ranks is two processes: a guard and its child.

The guard is the one that was started. It passes its signals down a pipe and exits with the code of
the child, which is out of its process group and does everything else. Both are subreapers. If the
guard dies the child sees the pipe close; if the child dies its processes fall to the guard.
"""

import contextlib
import ctypes
import json
import os
import signal
import termios
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from rankguard._wire import memfd
from rankguard_launcher.model import codes
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.system import children, forks, parent, procfs, pump, shm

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


class Notes:
    """What a guard or a thin parent must know if we are killed. drivers/takeover.py reads them."""

    def __init__(self) -> None:
        self.file = memfd.create("rankguard-notes")
        self._notes: dict[str, Any] = {}

    def add(self, **notes: Any) -> None:
        self._notes.update(notes)
        os.pwrite(self.file, json.dumps(self._notes).encode() + b"\n", 0)


def read_notes(file: int) -> Any:
    return json.loads(os.pread(file, os.fstat(file).st_size, 0).partition(b"\n")[0] or b"{}")


class Guard(NamedTuple):
    """The child's view of its guard."""

    signals: int  # the pipe
    notes: Notes


def become_subreaper() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def is_slurm(sender: int) -> bool:
    return procfs.read(sender, "comm").startswith("slurmstepd")


def split(take_over: Callable[[Any, int], NoReturn], ranks_have_terminal: bool = False) -> Guard:
    """Fork, and return in the child. The watched signals must be blocked already.

    If the child is killed, `take_over` gets its notes and the signal. With `ranks_have_terminal`,
    the child stays in our session, where /dev/tty can be opened. It is in the background there,
    so the guard reads the terminal for it.
    """
    settle_streams()
    stays = ranks_have_terminal and _can_write_from_background()
    typed = os.pipe() if stays and os.isatty(0) else None
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit codes would be thrown away
    (reading, writing), notes = os.pipe(), Notes()
    notes.add(bystanders=sorted(children.bystanders_of(os.getpid())))
    notes.add(shared_memory_before=list(shm.BEFORE))
    become_subreaper()
    try:
        child = os.fork()
    except OSError as error:
        raise cannot_fork(error) from None
    if child:
        os.close(reading)
        if typed:
            os.close(typed[0])
            pump.start(os.dup(0), typed[1])
        status, had_ctrl_c = _await_child(child, writing)
        if not os.WIFEXITED(status):
            take_over(read_notes(notes.file), os.WTERMSIG(status))
        if had_ctrl_c and os.WEXITSTATUS(status) == 128 + signal.SIGINT:
            parent.die_of_ctrl_c()
        os._exit(os.WEXITSTATUS(status))
    os.close(writing)
    if typed:
        os.dup2(typed[0], 0)
        for end in typed:
            os.close(end)
    os.setpgid(0, 0) if stays else os.setsid()
    become_subreaper()
    return Guard(reading, notes)


def cannot_fork(error: OSError) -> Refusal:
    return Refusal(f"cannot start a process: {error.strerror}. See ulimit -u.", codes.CANNOT_START)


def _can_write_from_background() -> bool:
    """False if we have no terminal."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return not termios.tcgetattr(terminal)[3] & termios.TOSTOP
    return False


def settle_streams() -> list[int]:
    """Children have no controlling terminal, so reading ours cannot stop them.

    Nothing would keep a background job from taking the shell's input either, so it gets none.
    Returns the standard streams that were closed, which are /dev/null now.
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


def _await_child(child: int, pipe: int) -> tuple[int, bool]:
    """Returns its status, and whether the terminal has sent us INT."""
    had_ctrl_c = False
    signal.pthread_sigmask(signal.SIG_SETMASK, WATCHED)  # one that is blocked waits, if ignored too
    os.set_blocking(pipe, False)
    forks.discard(0)  # whoever writes to it must not wait for us
    while True:
        info = signal.sigwaitinfo(WATCHED)
        signum = info.si_signo
        if signum == signal.SIGCHLD:
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                if exited[0] == child:
                    return exited[1], had_ctrl_c
            continue
        had_ctrl_c |= signum == signal.SIGINT and info.si_code == _SI_KERNEL
        with contextlib.suppress(OSError):
            os.write(pipe, bytes([signum | FROM_SLURM * is_slurm(info.si_pid)]))
        stops = signum == signal.SIGTSTP and signum not in forks.IGNORED
        if stops and signal.SIGCONT not in signal.sigpending():
            os.kill(os.getpid(), signal.SIGSTOP)
