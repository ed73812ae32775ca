"""Putting a process behind all others, in a way that can be undone."""

import _thread
import contextlib
import functools
import os

from rankguard_launcher.system import procfs
from rankguard_launcher.system.procfs import Process

_NONE = os.sched_param(0)


def lower(pid: int) -> bool:
    """False if it will still compete for a processor. If memory runs out, it is killed first."""
    _set_oom_score(pid, "1000")
    with contextlib.suppress(OSError):
        os.sched_setscheduler(pid, os.SCHED_IDLE if _can_return() else os.SCHED_BATCH, _NONE)
    return _can_return()


def restore(family: list[Process]) -> None:
    """To what we have ourselves."""
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    for process in family:
        _set_oom_score(process.pid, procfs.read(os.getpid(), "oom_score_adj"))
        done: set[str] = set()
        while threads := set(procfs.entries(process.pid, "task")) - done:  # it may be making more
            done |= threads
            for thread in threads:
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(int(thread), policy, parameters)


@functools.cache
def _can_return() -> bool:
    """From SCHED_IDLE, as from a higher nice value, that takes a privilege. A thread tries it."""
    answers, over = [], _thread.allocate_lock()

    def try_it() -> None:
        with contextlib.suppress(OSError):
            for policy in (os.SCHED_IDLE, os.SCHED_OTHER):
                os.sched_setscheduler(0, policy, _NONE)
            answers.append(True)
        over.release()

    over.acquire()
    with contextlib.suppress(RuntimeError):
        _thread.start_new_thread(try_it, ())
        over.acquire()
    return bool(answers)


def _set_oom_score(pid: int, score: str) -> None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write(score)
