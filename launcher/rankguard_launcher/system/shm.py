"""The files that MPI and its kin leave in /dev/shm when they are killed. Others are the user's."""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterable

from rankguard_launcher.system import procfs

_PROBE = "open_mpi."  # made empty and unlinked in MPI_Init, only to see that it can be
# An MPI library keeps each of these open or mapped from the moment it makes it.
_HELD_WHILE_NEEDED = ("mpich_shm_", "sm_segment.", "vader_segment.", "ucx_shm_", _PROBE)
_STARTED = time.time()
_LIBRARIES = tuple(
    "/dev/shm/" + prefix
    for prefix in (
        *("mpich_", "sm_segment.", "vader_segment.", "osc_sm.", "osc_rdma.", "open_mpi."),
        *("ucx_shm_", "psm_shm.", "psm2_shm.", "psm3_shm.", "Intel_MPI_", "nccl-", "torch_"),
    )
)


def files_of(processes: Iterable[procfs.Process]) -> set[str]:
    """Those that the processes have mapped."""
    return {
        path
        for process in processes
        for rest in procfs.read(process.pid, "maps").split(" /dev/shm/")[1:]
        if (path := "/dev/shm/" + rest.partition("\n")[0]).startswith(_LIBRARIES)
        and not path.endswith(" (deleted)")
    }


def remove(paths: Iterable[str]) -> None:
    """Those, and what a rank that died in MPI_Init had made before we could look."""
    with contextlib.suppress(OSError):
        made = [f"/dev/shm/{n}" for n in os.listdir("/dev/shm") if n.startswith(_HELD_WHILE_NEEDED)]
        paths = [*paths, *filter(_is_abandoned, made)]
    for path in paths:
        with contextlib.suppress(OSError):  # another rank was quicker
            os.unlink(path)


def _is_abandoned(path: str) -> bool:
    """The kernel grants a write lease only on a file that nobody else has open or mapped."""
    with contextlib.suppress(OSError):
        stat = os.lstat(path)
        is_complete = stat.st_size or os.path.basename(path).startswith(_PROBE)
        if stat.st_uid == os.geteuid() and is_complete and stat.st_ctime >= _STARTED:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end us
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                return True
    return False
