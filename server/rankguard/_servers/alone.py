"""Makes an MPI program that a call starts a world of one.

With the rank's variables it would try to join the job as this very rank, and die in MPI_Init. The
variables that only say which rank this is stay, since frameworks choose a GPU by them.
"""

import ctypes
import itertools
import json
import os

_JOINING = (
    *("PMI_FD", "PMI_PORT", "PMI_ID", "PMI_CONTROL_PORT", "HYDI_", "I_MPI_PMI_LIBRARY"),
    *("PMIX_", "PRTE_LAUNCHED", "OMPI_UNIVERSE_", "OMPI_APP_CTX_", "OMPI_FILE_LOCATION"),
    *("OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "OMPI_MCA_initial_wdir"),
    *("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_PMIX"),  # by these, Open MPI 4 expects Slurm's PMI
)
_SETTINGS = ("PMIX_MCA_", "PMIX_PREFIX", "PMIX_INSTALL_PREFIX", "OMPI_MCA_orte_tmpdir_base")
_OUTER = "_RANKGUARD_OUTER"  # by it, a rankguard that a call starts knows what is not its own


def forget_launcher() -> None:
    """Call this after MPI_Init."""
    outer = json.loads(os.environ.get(_OUTER, "{}"))
    for name in _names():
        if name.startswith(_JOINING) and not name.startswith(_SETTINGS):
            os.environ.pop(name, None)
            os.unsetenv(name)
            outer.pop(name, None)
    os.environ[_OUTER] = json.dumps(outer)


def _names() -> set[str]:
    """MPI_Init sets variables that `os.environ` does not show, and children inherit those too."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    in_c = itertools.takewhile(bool, map(entries.__getitem__, itertools.count()))
    return {os.fsdecode(entry.partition(b"=")[0]) for entry in in_c} | os.environ.keys()
