"""What a rankguard in front runs to get one supervisor onto every rank."""

import os
import sys
from typing import NamedTuple

from rankguard_launcher.schedulers import launchline, mpi, placement, tickets
from rankguard_launcher.settings import Settings
from rankguard_launcher.system import python
from rankguard_launcher.text import Refusal

# With these, an mpiexec would spread over the allocation instead of this machine.
_ALLOCATION = ("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODELIST", "SLURM_JOB_NODELIST")
# Open MPI's mpirun, when called by its full path, puts its own folders first in these.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
# Of a rank that exits unfinalized, in Open MPI 5 and 4. We have told what happened.
_NO_COMPLAINT = (
    "PRTE_MCA_prte_allowed_exit_without_sync",
    "OMPI_MCA_orte_allowed_exit_without_sync",
)


class Launch(NamedTuple):
    name: str
    commands: list[list[str]]
    environ: dict[str, str]
    size: int | None = None  # known if the launcher is our own choice
    hidden: dict[str, str] = {}  # noqa: RUF012 (variables that go to the ranks past the launcher)
    may_queue: bool = False


def _supervisor(settings: Settings, *place: int) -> list[str]:
    arguments = map(str, (settings.startup_timeout, *place))
    return python.command("rankguard_launcher.rank.joining", *arguments)


def local(settings: Settings, count: int) -> Launch:
    environ = placement.without_world(os.environ, "openmpi", "pmi")
    library = mpi.library()
    mpiexec = library and mpi.mpiexec_of(library)
    if library and mpiexec:
        argv = mpi.local_launch(mpiexec, library.vendor, count) + _supervisor(settings)
        hidden = {name: environ.pop(name) for name in _ALLOCATION if name in environ}
        hidden |= {name: environ[name] for name in _SEARCH_PATHS if name in environ}
        environ |= dict.fromkeys(_NO_COMPLAINT, "1")
        return Launch("mpiexec", [argv], environ, count, hidden)
    if settings.each or (library and count == 1):
        return direct(settings, count)
    if library:
        problem = f"mpi4py loads {library.vendor} from {library.path}, but its mpiexec is missing"
        raise Refusal(f"{problem}. Put that on PATH.", 125)
    raise Refusal(f"no MPI library was found. {mpi.INSTALL}", 125)


def direct(settings: Settings, count: int) -> Launch:
    commands = [_supervisor(settings, rank, count) for rank in range(count)]
    return Launch("a supervisor", commands, placement.without_world(os.environ), count)


def given(settings: Settings, launcher: list[str]) -> Launch:
    import shutil

    name = launcher[0]
    program = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if not program:
        raise Refusal(f"command not found: {name}", 127)
    is_srun = launchline.is_srun(name)
    argv = [name if shutil.which(name) else program, *launcher[1:]]
    if not is_srun and mpi.vendor_of(program) == mpi.OPEN_MPI:
        argv += ["-x", tickets.VARIABLE]
    environ = placement.without_world(os.environ, "openmpi", "pmi")
    may_queue = is_srun and "SLURM_JOB_ID" not in environ
    return Launch(name, [argv + _supervisor(settings)], environ, may_queue=may_queue)
