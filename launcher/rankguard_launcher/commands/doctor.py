"""`rankguard doctor`: what was found on this host, whether it fits together, and a real trial."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from rankguard_launcher.commands import adapters, options
from rankguard_launcher.commands.option_table import OPTIONS
from rankguard_launcher.model import hardware, masking, text
from rankguard_launcher.model.settings import OFF
from rankguard_launcher.observe.hardware import check, infiniband
from rankguard_launcher.sinks import store
from rankguard_launcher.sites import mpi, placement
from rankguard_launcher.system import python

_TRIAL_TIMEOUT = 60


class Finding(NamedTuple):
    level: str  # "ok", "warning" or "problem"
    subject: str
    text: str
    fix: str = ""


def examine(reading: options.Reading, place: placement.Place) -> Iterator[Finding]:
    library = mpi.library()
    yield from _mpi(library, place)
    yield _state_dir(reading.settings.state_dir)
    yield from _gpus()
    for name, port in infiniband.read().items():
        state = f"{name} is {port.state}, and its link is {port.physical_state}"
        if port.is_up:
            yield Finding("ok", "network", state)
        else:
            yield Finding("warning", "network", state, "Ignore this if the port is not in use.")
    for name, problem in adapters.examine():
        if problem:
            fix = "Install a newer rankguard, or an older version of that library."
            yield Finding("warning", "adapter", f"{name} does not fit: {problem}", fix)
        else:
            yield Finding("ok", "adapter", name)
    for warning in reading.warnings:
        yield Finding("warning", "settings", warning, "Correct or unset it.")
    if library and not mpi.mismatch(library.vendor, place.launcher, os.environ):
        yield _trial(place)


def settings_in_force(reading: options.Reading) -> list[tuple[str, str, str]]:
    rows, masked = [], masking.settings(vars(reading.settings))
    for option in OPTIONS:
        value = masked.get(option.name, getattr(reading.settings, option.name))
        if option.name == "stall_timeout" and reading.settings.learns_stall:
            value = "auto"
        elif option.name in ("show_ranks", "no_restart_on", "ok_after_notice") and value:
            value = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in value)
        elif option.name == "nnodes" and value:
            value = ":".join(map(str, dict.fromkeys(value)))
        elif option.name == "rdzv_endpoint" and value:
            value = text.endpoint(*value)
        elif value in (None, OFF) or value is False:
            value = "off"
        elif value is True:
            value = "on"
        elif option.metavar == "TIME":
            value = text.duration(value)
        spelled = shlex.join(value) if isinstance(value, list) else str(value)
        rows.append((option.flag, spelled, reading.sources.get(option.name, "default")))
    return rows


def _mpi(library: mpi.Library | None, place: placement.Place) -> Iterator[Finding]:
    if not library:
        yield Finding("problem", "library", "mpi4py finds no MPI library", mpi.INSTALL)
        return
    name = mpi.name_of(library)
    yield Finding("ok", "library", f"{name}, {library.path}")
    if mpiexec := mpi.mpiexec_of(library):
        yield Finding("ok", "mpiexec", mpiexec)
    else:
        yield Finding("warning", "mpiexec", "not found, so -n cannot work", "Put it on PATH.")
    if (mpirun := shutil.which("mpirun")) and mpi.vendor_of(mpirun) != library.vendor:
        fix = f"Use {mpiexec or 'the one of ' + name}, or rankguard -n."
        yield Finding("warning", "mpirun", f"{mpirun}, first on PATH, is not that of {name}", fix)
    offered = "PMIx" if "PMIX_RANK" in os.environ else "PMI" if "PMI_RANK" in os.environ else "none"
    if fix := mpi.mismatch(library.vendor, place.launcher, os.environ):
        yield Finding("problem", "PMI", f"the launcher offers {offered}", fix)
    elif place.launcher:
        yield Finding("ok", "PMI", f"the launcher offers {offered}")
    else:
        needed = "pmix" if library.vendor == mpi.OPEN_MPI else "pmi2"
        if name.startswith("Intel"):
            needed += ", with I_MPI_PMI_LIBRARY set to the path of Slurm's libpmi2.so"
        yield Finding("ok", "PMI", f"not under a launcher; under Slurm, use srun --mpi={needed}")


def _gpus() -> Iterator[Finding]:
    fix = "Keep jobs off this host, and tell its administrators."
    try:
        found = check.read_now()
    except TimeoutError:
        yield Finding("problem", "GPU", check.SILENT, fix)
        return
    if isinstance(found, str):
        yield Finding("warning", "GPU", f"NVML is installed, but says: {found}", "Run nvidia-smi.")
        return
    for gpu in found:
        if problems := [event.what for event in gpu.conditions()]:
            yield Finding("problem", "GPU", f"GPU {gpu.number} {', and '.join(problems)}", fix)
        elif throttled := hardware.of_throttling(gpu.throttling):
            advice = "Jobs will be slow here. Tell the host's administrators."
            yield Finding("warning", "GPU", f"GPU {gpu.number} {throttled}", advice)
        else:
            yield Finding("ok", "GPU", f"GPU {gpu.number}, {gpu.name}, {gpu.uuid}")


def _state_dir(folder: str | None) -> Finding:
    fix = "Set --state-dir to a writable folder that all hosts share."
    if not folder:
        return Finding("warning", "state folder", "off, so no records are kept", fix)
    try:
        with tempfile.TemporaryFile(dir=store.prepare(folder)):
            return Finding("ok", "state folder", folder)
    except OSError as error:
        return Finding("problem", "state folder", f"{folder}: {error.strerror}", fix)


def _trial(place: placement.Place) -> Finding:
    """A real job. Under a launcher it is made of these very ranks, and so spans every host."""
    flags = [
        "--serve",
        "--startup-timeout",
        str(_TRIAL_TIMEOUT),
        "--stop-timeout",
        str(_TRIAL_TIMEOUT),
    ]
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("RANKGUARD_", "TLLM_"))}
    environ["RANKGUARD_CONFIG"] = "off"
    environ["RANKGUARD_STATE_DIR"] = os.environ.get("RANKGUARD_STATE_DIR", "")
    if place.size == 1:
        flags += ["-n", "2", "--state-dir", "off"]
    argv = python.command("rankguard_launcher.entry", *flags, *python.command(__name__))
    done = subprocess.run(argv, env=environ, capture_output=True, text=True, close_fds=False)
    if done.returncode == 0:
        return Finding("ok", "trial", done.stdout.strip() or "this rank took part")
    *_, last = ["", *done.stderr.strip().splitlines()]
    said = [line for line in done.stderr.splitlines() if line.startswith("rankguard: ")]
    fix = " ".join(line.removeprefix("rankguard: ") for line in said[1:4] or said) or last
    return Finding("problem", "trial", f"a small job exited with {done.returncode}", fix)


def _greet() -> tuple[int, str]:
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(1), socket.gethostname()


def main() -> None:
    """The trial's task."""
    import rankguard

    with rankguard.connect() as world:
        counts, hosts = zip(*world.run(_greet), strict=True)
    if set(counts) != {world.size}:
        sys.exit(f"a sum over {world.size} ranks gave {counts}")
    print(f"{world.size} ranks on {', '.join(dict.fromkeys(hosts))} ran a collective")
