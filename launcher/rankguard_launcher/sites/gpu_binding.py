"""Slurm's --gpus-per-task and --gpu-bind, with which each task sees only its own GPUs."""

from collections.abc import Mapping

# srun reads these, so a step inherits its job's binding through them.
_ASKED = (
    *("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES"),
)


def is_bound(environ: Mapping[str, str]) -> bool:
    asked = (environ.get(name, "") for name in (*_ASKED[:3], "SLURMD_TRES_BIND"))
    return "SLURM_STEP_GPUS" in environ and any(one and "none" not in one for one in asked)


def gpus_of(environ: Mapping[str, str]) -> str:
    """What is equal for the tasks of a host that see the same GPUs.

    Where a cgroup hides the others, every task calls its GPU 0, and only Slurm's numbers differ.
    """
    return f"{environ.get('CUDA_VISIBLE_DEVICES')} {environ.get('SLURM_STEP_GPUS')}"


def without(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in _ASKED}


def for_all_gpus(environ: Mapping[str, str], ranks: int) -> list[str]:
    """srun's options with which one task gets the GPUs of so many. The job's own would apply."""
    kind, colon, count = environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")
    return [f"--gpus-per-node={kind}{colon}{int(count) * ranks}"] if count.isdecimal() else []


def local_rank_problem(environ: Mapping[str, str], local_rank: int) -> str:
    """Programs that are written for torchrun take the GPU whose number is their LOCAL_RANK."""
    count = environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1
    if local_rank < count or not is_bound(environ):
        return ""
    return (
        f"LOCAL_RANK is {local_rank}, but Slurm shows this task only {count} of the node's GPUs. "
        f"A program that uses cuda:LOCAL_RANK will fail. In that case, replace --gpus-per-task "
        f"and --gpu-bind with --gpus-per-node, or have the program use cuda:0"
    )
