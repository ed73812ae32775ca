"""What the text of a stack says. Its first paragraph is the main thread, by which ranks compare."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

Facts = Mapping[int, Mapping[str, Any]]  # each rank's answer to a survey
_FRAME = r'File "(.*)", line (\d+),? in (\S+)'
_TORCH = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")


def main(stack: str) -> str:
    return stack.partition("\n\n")[0]


def has_frames(stack: str) -> bool:
    return "most recent call last" in main(stack)


def grouped(facts: Facts) -> list[tuple[list[int], str]]:
    """Equal stacks together, the rarest first."""
    groups = defaultdict(list)
    for rank in sorted(facts):
        if facts[rank].get("stack"):
            groups[main(facts[rank]["stack"])].append(rank)
    return [(ranks, facts[ranks[0]]["stack"]) for ranks in sorted(groups.values(), key=len)]


def innermost(text: str) -> tuple[str, ...]:
    """The file and line of the last Python frame in a stack or a traceback."""
    frames = re.findall(_FRAME, text)
    return tuple(frames[-1][:2]) if frames else ()


def handled(stack: str) -> str:
    """The exception that the main thread is handling, as in a `finally` block."""
    found = re.search(r"\n\nwhile handling (.*), raised at \(most recent", stack)
    return found[1] if found else ""


def is_between_batches(stack: str) -> bool:
    return "/rankguard/_servers/server.py" in main(stack)


def torch_call(stack: str) -> str:
    """The function of torch.distributed that the main thread waits in, if any."""
    calls: list[str] = []
    for file, _, function in re.findall(_FRAME, main(stack)):
        if file.endswith(_TORCH):
            calls.append(function)
        elif not file.startswith("<rankguard") and "/torch/" not in file:
            calls.clear()  # it has called back, as to pickle an object
    return calls[0] if calls else ""


def mpi_call(known: Mapping[str, Any]) -> str:
    """The same for MPI. Only a native stack has its name."""
    found = re.search(r"\n  (\S+) .*\[in MPI\]$", main(known.get("stack", "")))
    return found[1].removeprefix("P") if found else "MPI" * bool(known.get("in_mpi"))
