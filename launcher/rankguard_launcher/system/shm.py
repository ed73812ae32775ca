"""The files that MPI and NCCL leave in /dev/shm when they are killed. Others are the user's.

A file is removed only if its name has a library's exact form, it is a regular file of our user's,
it was not there when we started, and no process has it open or mapped.
"""

import contextlib
import fcntl
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from rankguard_launcher.system import procfs
from rankguard_launcher.system.loop import Loop

# Whatever reads a rank's /proc files as it dies, as `ps` does, keeps its memory mapped a moment
# longer. So a file that is still in use when its ranks are gone gets this long to come free.
LINGER, _LOOK_EVERY = 0.5, 0.005

_FOLDER = "/dev/shm/"
_TURN_WAIT = 0.5
_HEX, _NUMBER, _RANDOM = "[0-9a-f]+", "(0|[1-9][0-9]*)", "[0-9A-Za-z]{6}"
_PROBE = r"open_mpi\.[0-9]{4}"  # made empty and unlinked in MPI_Init, only to see that it can be
# MPI_Init makes these, and keeps each open or mapped for as long as it needs it.
_OF_MPI_INIT = "|".join(
    (
        rf"mpich_(shm|vci)_{_HEX}_{_NUMBER}",
        rf"mpich_shar_tmp{_RANDOM}",
        rf"(sm|vader)_segment\..+\.{_HEX}\.{_NUMBER}",  # Open MPI's: host, job and local rank
        _PROBE,
        r"ucx_shm_posix_[0-9a-f]{1,16}",
        rf"[1-9][0-9]*:{os.getuid()}(:{_NUMBER}){{1,2}}",  # libfabric's: pid, user and endpoint
    )
)
_OF_ANY_LIBRARY = "|".join(
    (
        _OF_MPI_INIT,
        rf"osc_(sm|rdma)\..+\.{_HEX}(\.[0-9:-]+){{1,2}}",  # Open MPI's windows
        r"psm[23]?_shm\.[0-9a-fx.:-]{16,}",
        rf"(Intel_MPI_|nccl-){_RANDOM}",
        rf"nccl-shm-(send|recv)-{_HEX}(-{_NUMBER}){{2,3}}",  # older NCCL's
    )
)
_LIKE_A_WORD = "(Intel_MPI_|nccl-)([A-Z]?[a-z]*|[A-Z]*)[0-9]*"  # as nccl-output, by luck or by hand


def _listing() -> set[tuple[str, int]]:
    with contextlib.suppress(OSError), os.scandir(_FOLDER) as entries:
        return {(e.name, e.inode()) for e in entries if re.fullmatch(_OF_ANY_LIBRARY, e.name)}
    return set()


BEFORE = _listing()  # a file's times would not do: using an old one renews them


def files_of(processes: Iterable[procfs.Process]) -> set[str]:
    """Those that the processes have mapped."""
    return {
        _FOLDER + name
        for process in processes
        for rest in procfs.read(process.pid, "maps").split(" " + _FOLDER)[1:]
        if "/" not in (name := rest.partition("\n")[0]) and re.fullmatch(_OF_ANY_LIBRARY, name)
    }


def any_in_use(paths: Iterable[str]) -> bool:
    for path in filter(os.path.isfile, paths):
        with _our_turn(), contextlib.suppress(OSError):
            try:
                with _to_ourselves(path):
                    pass
            except BlockingIOError:
                return True
    return False


async def remove_once_free(
    loop: Loop,
    paths: Collection[str],
    cut_short: bool,
    patience: float = LINGER,
    on_wait: Callable[[], object] = bool,
) -> list[str]:
    give_up_at = loop.now + patience
    while loop.now < give_up_at and any_in_use(paths):
        on_wait()
        await loop.sleep(_LOOK_EVERY)
    return remove(paths, cut_short)


def remove(paths: Iterable[str], cut_short: bool = True) -> list[str]:
    """Remove what `files_of` found, and return the files that are left in doubt.

    A rank that was cut short may have died in MPI_Init before we could look, so then what MPI_Init
    makes goes even if we have not seen it mapped. That cannot be told from a file of another job
    of this user's that has died in MPI_Init meanwhile.
    """
    seen, in_doubt = set(paths), []
    names = [name for name, _ in _listing() - BEFORE]
    if not names:
        return []
    with _our_turn():
        for name in sorted(names):
            path = _FOLDER + name
            # It may be in use, or another rank may have been quicker.
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
                    continue
                with _to_ourselves(path) as is_certain:
                    if path in seen:
                        goes = not _may_be_the_users(name, status)
                    else:
                        goes = cut_short and is_certain and _is_of_mpi_init(name, status)
                    if goes:
                        os.unlink(path)
                    else:
                        in_doubt.append(path)
    return in_doubt


def _may_be_the_users(name: str, status: os.stat_result) -> bool:
    """A library's random names come from mkstemp, whose files are private."""
    return bool(re.fullmatch(_LIKE_A_WORD, name)) and stat.S_IMODE(status.st_mode) != 0o600


def _is_of_mpi_init(name: str, status: os.stat_result) -> bool:
    """Another job may be creating an empty one just now: its name exists before it is open."""
    return bool(re.fullmatch(_OF_MPI_INIT if status.st_size else _PROBE, name))


@contextlib.contextmanager
def _to_ourselves(path: str) -> Iterator[bool]:
    """Raise if it is open or mapped elsewhere. Gives False on a kernel that cannot tell."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            is_certain = True
        except BlockingIOError:
            raise
        except OSError:
            is_certain = False
        yield is_certain


@contextlib.contextmanager
def _our_turn() -> Iterator[None]:
    """Two processes that look at a file together would each take the other for its user."""
    give_up_at = time.monotonic() + _TURN_WAIT
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder = os.open(_FOLDER, os.O_RDONLY)
            stack.callback(os.close, folder)
            while time.monotonic() < give_up_at:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.001)
        yield
