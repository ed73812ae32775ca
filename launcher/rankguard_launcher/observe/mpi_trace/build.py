"""Building trace.c with the job's own MPI compiler. This runs in a process of its own."""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile

from rankguard_launcher.sites import linkage, mpi
from rankguard_launcher.system import elf, programs

_SOURCE = os.path.join(os.path.dirname(__file__), "trace.c")
# Without --as-needed, every process of the rank would load MPI.
_OPTIONS = "-shared", "-fPIC", "-O2", "-w", "-Wl,--as-needed", _SOURCE, "-ldl"


def main() -> None:
    """The arguments are the rank's command. Prints the library's path, or exits with the reason."""
    command = sys.argv[1:]
    needed = [name for path in programs.behind(command) for name in elf.read(path).needed()]
    if any("libasan" in name for name in (*needed, os.environ.get("LD_PRELOAD", ""))):
        sys.exit("AddressSanitizer must be the first library that a program loads")
    if not (compiler := _compiler(command)):
        sys.exit("there is no mpicc; name your MPI's C compiler in MPICC")
    try:
        print(_built_with(compiler))
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")


def _compiler(command: list[str]) -> str | None:
    if chosen := os.environ.get("MPICC"):
        return programs.find(chosen)
    library = linkage.library_of(command) or mpi.library()
    if library and (mpiexec := mpi.mpiexec_of(library)):
        own = "mpicc.openmpi" if library.vendor == mpi.OPEN_MPI else "mpicc.mpich"
        for name in (own, "mpicc"):
            if found := programs.find(name, [os.path.dirname(mpiexec)]):
                return found
    return programs.find("mpicc")


def _built_with(compiler: str) -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.abspath(os.path.join(cache, "rankguard"))
    if set(folder) & set(" :"):
        sys.exit(f"LD_PRELOAD cannot name a file in {folder}; set XDG_CACHE_HOME to another folder")
    with open(_SOURCE, "rb") as source:
        facts = source.read(), compiler, os.stat(compiler).st_mtime, platform.machine()
    library = f"{folder}/mpi-trace-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.so"
    if not os.path.exists(library):
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other hosts may build it too
            draft = os.path.join(scratch, "trace.so")
            result = subprocess.run(
                [compiler, *_OPTIONS, "-o", draft], capture_output=True, text=True, errors="replace"
            )
            if result.returncode:
                lines = result.stderr.splitlines() or [f"it exited with {result.returncode}"]
                sys.exit(f"{compiler}: {next((one for one in lines if 'error' in one), lines[0])}")
            if any("mpi" in name for name in elf.read(draft).needed()):
                sys.exit(f"{compiler} links MPI into a library that does not call it")
            os.replace(draft, library)
    return library
