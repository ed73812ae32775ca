"""The files that MPI and its kin leave in /dev/shm when they are killed. Others are the user's."""

import contextlib
import os
from collections.abc import Iterable

from rankguard_launcher.system import procfs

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
    for path in paths:
        with contextlib.suppress(OSError):  # another rank was quicker
            os.unlink(path)
