"""What a rankguard in front runs to get one thin parent onto every rank."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from rankguard_launcher.model import codes
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import launchline, linkage, mpi, placement, tickets
from rankguard_launcher.system import programs, python

# With these, an mpiexec would spread over the allocation instead of this machine.
_ALLOCATION = (
    *("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODELIST", "SLURM_JOB_NODELIST"),
    *("OMPI_MCA_orte_default_hostfile", "OMPI_MCA_orte_default_dash_host"),
    *("OMPI_MCA_orte_rankfile", "PRTE_MCA_prte_default_hostfile"),
)
# Open MPI's mpirun, when called by its full path, puts its own folders first in these.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
# Of a rank that exits unfinalized, in Open MPI 5 and 4. We have told what happened.
_NO_COMPLAINT = (
    "PRTE_MCA_prte_allowed_exit_without_sync",
    "OMPI_MCA_orte_allowed_exit_without_sync",
)
_HYDRA_POLICIES = ("envall", "envlist", "envnone", "genvall", "genvlist", "genvnone")


class Launch(NamedTuple):
    name: str
    argv: list[str]  # empty if there is no launcher, and we start the thin parents ourselves
    environ: dict[str, str]
    size: int | None = None  # known if the launcher is our own choice
    hidden: dict[str, str | None] = {}  # noqa: RUF012 (set or unset for the ranks, past the launcher)
    may_queue: bool = False
    line: launchline.CommandLine | None = None  # if it is the user's


def _parent(size: int = 0) -> list[str]:
    return python.thin_parent("main", str(size))


def local(settings: Settings, count: int, command: list[str]) -> Launch:
    environ = placement.without_world(os.environ, "openmpi", "pmi")
    # Under another library's mpiexec, each of the program's ranks would be a world of one.
    library = None if settings.serve else linkage.library_of(command)
    if not library or not (mpiexec := mpi.mpiexec_of(library)):
        library = mpi.library()
        mpiexec = library and mpi.mpiexec_of(library)
    if library and mpiexec:
        argv = mpi.local_launch(mpiexec, library.vendor, count) + _parent(count)
        hidden: dict[str, str | None]
        hidden = {name: environ.pop(name) for name in _ALLOCATION if name in environ}
        hidden |= {name: environ[name] for name in _SEARCH_PATHS + _NO_COMPLAINT if name in environ}
        hidden |= {name: None for name in _NO_COMPLAINT if name not in environ}
        environ |= dict.fromkeys(_NO_COMPLAINT, "1") | mpi.without_ssh(library)
        return Launch("mpiexec", argv, environ, count, hidden)
    if not settings.serve or (library and count == 1):
        return direct(count)
    if library:
        problem = f"mpi4py loads {library.vendor} from {library.path}, but its mpiexec is missing"
        raise Refusal(f"{problem}. Put that on PATH.", codes.CANNOT_START)
    raise Refusal(f"no MPI library was found. {mpi.INSTALL}", codes.CANNOT_START)


def direct(count: int) -> Launch:
    return Launch("a rankguard process", [], placement.without_world(os.environ), count)


def given(line: launchline.CommandLine, command: list[str] | None = None) -> Launch:
    """It runs thin parents, unless there is another `command`."""
    name = line.launcher
    argv = [*line.wrappers, _program(line)]
    for option in line.options:
        argv += _admitting_ticket(option)
    environ = placement.without_world(os.environ, "openmpi", "pmi")
    if launchline.is_srun(name):
        from rankguard_launcher.sites import containers

        is_contained = containers.is_asked_for(line, environ)
        argv += command or (containers.thin_parent() if is_contained else _parent())
        return Launch(name, argv, environ, may_queue="SLURM_JOB_ID" not in environ, line=line)
    has_policy = any(option.name in _HYDRA_POLICIES for option in line.options)
    if environ.get("HYDRA_ENV", "all") != "all" and not has_policy and _is_hydra(line):
        argv += ["-genvlist", tickets.VARIABLE]
    if "/pals/" in os.path.realpath(programs.find(_program(line)) or "/"):
        environ["PALS_TRANSFER"] = "0"  # or it runs a copy of our Python, away from its packages
    count = line.value("n", "np", "c")
    size = int(count) if count.isdecimal() else 0
    return Launch(name, argv + (command or _parent(size)), environ, line=line)


def on_hosts(
    line: launchline.CommandLine,
    plan: Mapping[str, int],
    is_resized: bool,
    command: list[str] | None = None,
) -> Launch:
    from rankguard_launcher.sites import hostpool

    line, variables = hostpool.confined(line, plan, is_resized, _is_hydra(line))
    launch = given(line, command)
    return launch._replace(environ=launch.environ | variables)


def _program(line: launchline.CommandLine) -> str:
    if line.wrappers or programs.find(line.launcher):
        return line.launcher
    if not (program := programs.find(line.launcher, [os.path.dirname(sys.executable)])):
        raise Refusal(f"command not found: {line.launcher}", codes.NOT_FOUND)
    return program


def _is_hydra(line: launchline.CommandLine) -> bool:
    path = not launchline.is_srun(line.launcher) and programs.find(_program(line))
    return bool(path and mpi.vendor_of(path) == mpi.MPICH)


def leaves_terminal(line: launchline.CommandLine) -> bool:
    """Whether its ranks can open /dev/tty. Other launchers start theirs in new sessions."""
    path = not launchline.is_srun(line.launcher) and programs.find(_program(line))
    return bool(path and mpi.vendor_of(path) == mpi.OPEN_MPI)


def _admitting_ticket(option: launchline.Option) -> list[str]:
    """Hydra takes one such option at most, and only the ticket's name may be on a command line."""
    if option.name in ("envnone", "genvnone"):
        return ["-" + option.name.replace("none", "list"), tickets.VARIABLE]
    if option.name in ("envlist", "genvlist"):
        return ["-" + option.name, f"{option.value},{tickets.VARIABLE}"]
    return option.words


def command_of(line: launchline.CommandLine) -> list[str]:
    """Launchers look for a program in more places than PATH."""
    name, *arguments = line.command
    folders = [folder for folder in line.value("path").split(":") if folder]
    found = folders and programs.find(name, folders)
    if not found and not programs.find(name):
        working = line.value("wdir", "wd", "chdir", "-D") or "."
        found = programs.find(name, [working]) and f"./{name}"
    return [found or name, *arguments]
