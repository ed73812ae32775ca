"""Which rank this process is, by the variables that launchers set."""

import json
import os
from collections.abc import Iterator, Mapping, MutableMapping
from typing import NamedTuple

from rankguard_launcher.model import codes
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.system import procfs

OUTER = "_RANKGUARD_OUTER"  # what a job's command inherited, so that a job within it can tell

# Under mpirun inside an allocation Slurm's variables are stale, so they come last.
_PLACES = {
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    "pmi": ("PMI_RANK", "PMI_SIZE", "PMI_FD"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"),
}
_LOCAL_SIZES = {"openmpi": "OMPI_COMM_WORLD_LOCAL_SIZE", "pmi": "MPI_LOCALNRANKS"}
# Inside these, ranks find each other only by `LAUNCH_IDS`. Some tell nobody how many there are.
TORCH, _PMIX = "torchrun or an operator", "a PMIx launcher"
_OTHERS = {
    TORCH: ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    "Flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID"),
    "jsrun": ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", ""),
    "MVAPICH": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ""),
    "mpirun_rsh": ("MPIRUN_RANK", "MPIRUN_NPROCS", "MPIRUN_ID"),
    "POE": ("MP_CHILD", "MP_PROCS", ""),
    "PALS": ("PALS_RANKID", "", "PALS_APID"),
    "aprun": ("ALPS_APP_PE", "", "ALPS_APP_ID"),
    "mpiexec -pmi-port": ("PMI_ID", "", "PMI_PORT"),
    "a PMI launcher": ("PMI_RANK", "", "PMI_FD"),
    _PMIX: ("PMIX_RANK", "", "PMIX_NAMESPACE"),
}
# What tells one launch from all others. The first is the launcher's own, and is always set.
LAUNCH_IDS = {
    "Flux": ("FLUX_JOB_ID", "FLUX_ENCLOSING_ID", "FLUX_JOB_ID_PATH"),
    "jsrun": ("PMIX_NAMESPACE", "LSB_JOBID", "LSB_JOBINDEX"),
    "PALS": ("PALS_APID",),
}
_NAMES = {name for names in (*_PLACES.values(), *_OTHERS.values()) for name in names if name}
# The prefixes of the variables by which a process joins each launcher's world.
_JOINING = {
    "openmpi": (
        *("OMPI_COMM_WORLD_", "OMPI_WORLD_", "OMPI_UNIVERSE_", "OMPI_NUM_APP_", "OMPI_APP_CTX_"),
        *("OMPI_FIRST_RANKS", "OMPI_FILE_LOCATION", "OMPI_MCA_num_procs", "OMPI_MCA_initial_wdir"),
        *("OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "PRTE_LAUNCHED", "PMIX_"),
    ),
    "pmi": ("PMI_", "HYDI_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "slurm": ("SLURM_STEP_ID", "SLURM_STEPID", "SLURM_PROCID", "SLURM_PMIX"),
}
# Unless a launcher has left one of its marks, all variables with a prefix are the user's settings.
_MARKS = {
    "OMPI_MCA_": ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "OMPI_MCA_orte_precondition_transports"),
    "PMI_": ("PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT", "PMI_ID", "PMI_CONTROL_PORT"),
    "PMIX_": ("PMIX_RANK", "PMIX_NAMESPACE"),
}
_PMIX_TUNING = ("PMIX_MCA_", "PMIX_PREFIX", "PMIX_INSTALL_PREFIX")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell, and other steps that are not srun's


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    launcher: str = ""
    # These two are given where there is one command on each host.
    host: str = ""
    ranks_here: int = 1


def detect(environ: Mapping[str, str]) -> Place:
    for launcher, (rank, size, _) in _PLACES.items():
        if rank not in environ or size not in environ:
            continue
        try:
            step = int(environ.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP))
            place = Place(int(environ[rank]), int(environ[size]), launcher)
        except ValueError:
            place = Place(-1)
        if not 0 <= place.rank < place.size:
            raise Refusal(f"{rank}={environ[rank]!r} of {size}={environ[size]!r} is not a rank")
        if launcher == "pmi" and "PMI_JOBID" in environ and step < _FIRST_SPECIAL_STEP:
            return place._replace(launcher="slurm")  # srun --mpi=pmi2
        if launcher != "slurm" or step < _FIRST_SPECIAL_STEP:
            return place
    return Place()


def launched(environ: Mapping[str, str], count: int = 0) -> Place:
    """For a process that we know a launcher started. `count` is from that launcher's line."""
    place = detect(environ)
    if place.launcher in ("openmpi", "pmi") or (place.launcher and not count):
        return place
    for other in _others(environ):
        if other.launcher != TORCH and other.rank < (size := other.size or count):
            return other._replace(size=size)
    if not place.launcher and count != 1:
        raise Refusal(
            "the launcher's variables do not say which rank this is, or of how many. "
            "Give it -n, or use srun, or the mpiexec of MPICH or Open MPI.",
            codes.CANNOT_START,
        )
    return place


def ranks_here(place: Place, environ: Mapping[str, str]) -> int:
    """How many of the launch's ranks are on this host; 1 if the launcher does not say."""
    if place.launcher == "slurm":
        return environ.get("SLURM_GTIDS", "").count(",") + 1
    count = environ.get(_LOCAL_SIZES.get(place.launcher, ""), "")
    return max(int(count), 1) if count.isdecimal() else place.ranks_here


def node(place: Place, environ: Mapping[str, str]) -> str:
    """This host, as its launcher's host file or the allocation has it."""
    by_hydra = place.launcher == "pmi" and environ.get("MPIR_CVAR_CH3_INTERFACE_HOSTNAME")
    return place.host or by_hydra or environ.get("SLURMD_NODENAME", "")


def stranger(environ: Mapping[str, str], place: Place) -> Place | None:
    """The place that a launcher gave us, if `detect` has missed it. An untold size is 0."""
    for other in _others(environ):
        has_id = _OTHERS[other.launcher][2] in environ
        if not other.size:  # the launchers that we know set such variables too
            in_step = "SLURM_STEP_ID" in environ and environ.get("SLURM_PROCID") == str(other.rank)
            missed = not in_step and place.launcher not in ("openmpi", "pmi", *LAUNCH_IDS)
            missed &= other != Place(0, 0, _PMIX) or has_id  # every PMIx server names its job
        elif place.size == 1:
            missed = other.size > 1
        else:  # it may stand between srun and us. Without its id, a script has set the variables
            missed = place.launcher == "slurm" and has_id and other.size > place.size
        if missed:
            return other
    return None


def adopted(environ: Mapping[str, str], place: Place) -> Place:
    """A stranger's place, if its ranks can find each other. `rankguard -n` must not ask this."""
    other = stranger(environ, place)
    if not other or other.rank >= other.size or other.launcher not in LAUNCH_IDS:
        return place
    return other if LAUNCH_IDS[other.launcher][0] in environ else place


def evidence(other: Place, environ: Mapping[str, str]) -> str:
    return " ".join(f"{name}={environ[name]}" for name in _OTHERS[other.launcher][:2] if name)


def _others(environ: Mapping[str, str]) -> Iterator[Place]:
    for launcher, (rank, size, _) in _OTHERS.items():
        numbers = environ.get(rank, ""), environ.get(size, "") if size else "0"
        if all(number.isdecimal() for number in numbers) and (not size or int(numbers[1])):
            yield Place(int(numbers[0]), int(numbers[1]), launcher)


def without_world(environ: Mapping[str, str], *launchers: str) -> dict[str, str]:
    """Drop the variables that would make a process join these launchers' worlds, or any."""
    prefixes = sum((_JOINING[name] for name in launchers or _JOINING), ())
    own = tuple(prefix for prefix, marks in _MARKS.items() if environ.keys().isdisjoint(marks))
    return {
        name: value
        for name, value in environ.items()
        if name.startswith(own + _PMIX_TUNING) or not name.startswith(prefixes)
    }


def mark_as_outer(environ: dict[str, str], ours: list[str]) -> None:
    """Note the ranks in `environ`, and the variables that belong to this job alone."""
    names = [*ours, *sorted(_NAMES)]
    environ[OUTER] = json.dumps({name: environ[name] for name in names if name in environ})


def forget_outer_job(environ: MutableMapping[str, str]) -> None:
    """What still has the value that an outer job gave it is not meant for this one."""
    outer = json.loads(environ.pop(OUTER, "{}"))

    def unchanged(names: tuple[str, ...]) -> bool:
        return names[0] in outer and all(environ.get(name) == outer.get(name) for name in names)

    stale = [launcher for launcher, names in _PLACES.items() if unchanged(names)]
    if stale and detect(without_world(environ, *stale)).launcher:
        kept = without_world(environ, *stale)  # a new launcher stands between the two jobs
    else:
        kept = without_world(environ) if stale else dict(environ)
    others = {name for names in _OTHERS.values() if unchanged(names) for name in names}
    pmi = {name for name in others if name.startswith("PMI")}  # a new launcher may use the same
    if _is_shells_place(kept) or (pmi and not detect(kept).launcher):
        kept = without_world(kept)
    inherited = (others - pmi) | {name for name in outer.keys() - _NAMES if unchanged((name,))}
    for name in list(environ):
        if name in inherited or name not in kept or name.startswith("_RANKGUARD_"):
            del environ[name]


def _is_shells_place(environ: Mapping[str, str]) -> bool:
    """As after `srun --pty -n 2 bash`: no other rank runs what is typed there."""
    if detect(environ).size == 1:
        return False
    from rankguard_launcher.system import origin

    names = [name for names in _PLACES.values() for name in names]
    return origin.came_through_prompt({name: environ.get(name) for name in names})


def launchers_cpus(place: Place, environ: Mapping[str, str], task: int) -> set[int]:
    """The processors that the launcher had, before it bound its task to some of them."""
    cpus = os.sched_getaffinity(task)
    try:
        if place.launcher == "slurm":
            for mask in filter(None, environ.get("SLURM_CPU_BIND_LIST", "").split(",")):
                bits = int(mask, 16) if "mask" in environ.get("SLURM_CPU_BIND_TYPE", "") else 0
                cpus |= {cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1}
        elif place.launcher and (process := procfs.find(task)):
            above = procfs.find(process.parent)
            while above and above.name in procfs.SHELLS:
                above = procfs.find(above.parent)
            cpus |= os.sched_getaffinity(above.pid) if above else set()
    except (OSError, ValueError):
        pass
    return cpus
