"""What the check runs on, and whether it can run there."""

import subprocess
import sys
from dataclasses import dataclass

from gpu import environment, processes
from gpu.job import plan
from gpu.meter import Meter, NoMeter

_PROBE_TIMEOUT = 90
_REHEARSE = "`scripts/gpu-check --cpu` rehearses the cases without one."


class Refusal(Exception):
    """No case can run here."""


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    meter: Meter | None  # None in a rehearsal

    @property
    def on_gpu(self):
        return self.meter is not None


def examine(folder, on_gpu):
    found = _probe(folder, on_gpu)
    versions = {name: found[name] for name in ("rankguard", "Python", "PyTorch")}
    if not on_gpu:
        unused = dict.fromkeys(("CUDA", "NCCL", "Driver", "GPUs"), "not used")
        return Machine(versions | unused, None)
    if not found["gpus"]:
        why = "finds none" if found["CUDA"] else "was built without CUDA"
        raise Refusal(
            f"this needs an NVIDIA GPU, and PyTorch {found['PyTorch']} {why}. {_REHEARSE}"
        )
    if not found["NCCL"]:
        raise Refusal(f"PyTorch {found['PyTorch']} was built without NCCL.")
    try:
        meter = Meter([gpu["uuid"] for gpu in found["gpus"]])
    except NoMeter as error:
        raise Refusal(f"NVML cannot read the GPUs, so leftovers would go unseen: {error}") from None
    gpus = ", ".join(gpu["name"] for gpu in found["gpus"])
    if len(found["gpus"]) < plan.RANKS:
        gpus += f", shared by {plan.RANKS} ranks"
    versions |= {"CUDA": found["CUDA"], "NCCL": found["NCCL"], "Driver": meter.driver, "GPUs": gpus}
    return Machine(versions, meter)


def _probe(folder, on_gpu):
    folder.mkdir()
    argv = [sys.executable, "-m", "gpu.probe"]
    try:
        code = processes.start(argv, folder, environment.variables(folder, on_gpu)).wait(
            _PROBE_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"PyTorch did not load and list the GPUs in {_PROBE_TIMEOUT} s.") from None
    if code:
        said = (folder / "stderr").read_text(errors="replace").strip().rpartition("\n")[2]
        raise Refusal(
            f"{sys.executable} cannot load PyTorch and rankguard: {said or f'exit code {code}'}"
        )
    return plan.read_note(folder / "found.json")
