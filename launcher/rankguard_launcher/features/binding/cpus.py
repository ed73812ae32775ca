"""Which processors a rank gets, of those that its supervisor has.

A rank's home is the NUMA node of the GPU with its local number. With no GPU, the ranks are spread
over the nodes in blocks. Ranks that would get nothing of their own share.
"""

import glob
import os
from collections.abc import Sequence

_SYS = "/sys"
Cpus = frozenset[int]


def choose(mode: str, rank: int, ranks: int, allowed: Cpus, gpus: Sequence[str]) -> Cpus:
    """`rank` and `ranks` are local. The modes after "core" and "numa" are torchrun's."""
    nodes = _groups(glob.glob(f"{_SYS}/devices/system/node/node[0-9]*/cpulist"), allowed) or [
        allowed
    ]
    homes = [_home(number, ranks, nodes, gpus) for number in range(ranks)]
    home = homes[rank]
    if mode == "core" and not gpus:  # or a node could be left with no rank
        home, homes = allowed, [allowed] * ranks
    place, sharers = homes[:rank].count(home), homes.count(home)
    if mode == "numa":
        return home
    if mode == "socket":
        return Cpus().union(*_around(home, "topology/core_siblings_list", allowed)) or home
    if mode == "core-complex":
        caches = _around(home, "cache/index3/shared_cpu_list", home) or [home]
        return caches[place % len(caches)]
    cores = _around(home, "topology/thread_siblings_list", home) or [
        Cpus({c}) for c in sorted(home)
    ]
    first, last = (len(cores) * n // sharers for n in (place, place + 1))
    return Cpus().union(*cores[first : max(last, first + 1)])


def _home(rank: int, ranks: int, nodes: list[Cpus], gpus: Sequence[str]) -> Cpus:
    near = (
        _read(f"{_SYS}/bus/pci/devices/{gpus[rank % len(gpus)]}/local_cpulist") if gpus else Cpus()
    )
    candidates = [node for node in nodes if node & near] or nodes
    return candidates[rank * len(candidates) // ranks]


def _around(cpus: Cpus, file: str, allowed: Cpus) -> list[Cpus]:
    return _groups([f"{_SYS}/devices/system/cpu/cpu{cpu}/{file}" for cpu in cpus], allowed)


def _groups(paths: list[str], allowed: Cpus) -> list[Cpus]:
    return sorted(filter(None, {_read(path) & allowed for path in paths}), key=min)


def _read(path: str) -> Cpus:
    """A list such as 0-3,8."""
    if not os.path.exists(path):
        return Cpus()
    with open(path) as file:
        runs = [run.split("-") for run in file.read().strip().split(",") if run]
    return Cpus(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1))
