"""Which MPI library a program is linked to, and whether a running one has initialised it."""

import os
import re
from collections.abc import Mapping

from rankguard_launcher.sites import mpi
from rankguard_launcher.system import elf, procfs, programs

# Cray's and other vendors' own libraries have other names, and launchers that we cannot judge.
_MPI = r"libmpi(?:ch|_abi)?\.so\."
_PLAIN = r"ld-|lib(c|m|dl|rt|pthread|util|z|expat|selinux|tinfo|gcc_s|stdc\+\+|python[\d.t]*)\.so"
_INIT = ("mpi_init", "mpi_init_thread", "mpi_init_f08", "mpi_init_thread_f08", "mpi_session_init")
_LDD_TIMEOUT = 5
# MPICH exports no flag that says whether MPI_Init has run, and we cannot call into the rank.
# Loading a library leaves the start of its .bss zero. In Open MPI 4 and 5 and MPICH 4 and 5,
# MPI_Init sets some two thousand bytes there or more, and MPI_Finalize leaves most of them.
_BSS_SAMPLE, _SET_BY_INIT = 1 << 17, 500


def library_of(command: list[str]) -> mpi.Library | None:
    """That of the first MPI program which the command is seen to run."""
    found = (among(linked(path)) for path in dict.fromkeys(programs.behind(command)))
    return next(filter(None, found), None)


def linked(program: str) -> list[str]:
    """Its libraries as the dynamic linker finds them, unless none of them could bring in MPI."""
    if all(re.match(_PLAIN, name) for name in elf.read(program).needed()):
        return []
    listing = mpi.output_of(["ldd", os.path.abspath(program)], _LDD_TIMEOUT)
    return [os.path.realpath(path) for path in re.findall(r"=> (/.*) \(0x", listing)]


def mapped(maps: str) -> list[str]:
    """A process's libraries, from the text of its /proc/PID/maps."""
    return list(dict.fromkeys(re.findall(r" (/.*\.so.*)", maps)))


def among(libraries: list[str]) -> mpi.Library | None:
    path = next((path for path in libraries if re.match(_MPI, os.path.basename(path))), None)
    vendor = mpi.OPEN_MPI if _has(libraries, "libmpi.so.40", "libopen-pal") else mpi.MPICH
    return mpi.Library(vendor, path) if path else None


def can_join(vendor: str, libraries: list[str], environ: Mapping[str, str]) -> bool:
    """Whether MPI_Init may find the other ranks, if only by a way that no supervisor sees."""
    if mpi.is_offered(vendor, environ) or "I_MPI_PMI_LIBRARY" in environ:
        return True
    if "PMIX_RANK" in environ and _has(libraries, "libpmix"):
        return True
    if _has(libraries, "libpmi.", "libpmi2.", "libpals"):
        return True
    # Under srun, Open MPI 4 either loads Slurm's libpmi or aborts.
    return "SLURM_STEP_ID" in environ and _has(libraries, "libopen-rte")


def calls_init(program: str) -> bool:
    """Whether it holds a call of MPI_Init, from C or Fortran."""
    return any(name.lower().rstrip("_") in _INIT for name in elf.read(program).undefined())


def is_initialised(pid: int, maps: str) -> bool:
    """MPICH exports no variable that tells, so we go by the marks that MPI_Init leaves.

    MPI_Initialized would have to be called inside the process, and a world of one tells no launcher
    of itself. We ask this only of a library that has no way to join the other ranks. If the marks
    ever change, such a job runs as it would without us.
    """
    bss = rf"-(\w+) rw-p .*/{_MPI}.*\n\1-(\w+) rw-p \w+ 00:00 0 *\n"
    if not (found := re.search(bss, maps)):
        return False
    start, end = (int(address, 16) for address in found.groups())
    try:
        with procfs.memory(pid) as memory:
            sample = os.pread(memory.fileno(), min(end - start, _BSS_SAMPLE), start)
    except OSError:
        return False
    return len(sample) - sample.count(0) > _SET_BY_INIT


def _has(libraries: list[str], *prefixes: str) -> bool:
    return any(os.path.basename(path).startswith(prefixes) for path in libraries)
