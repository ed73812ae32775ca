"""What a family of processes is doing, in words.

Ranks are compared by the first paragraph, so it has no pid or thread id.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from rankguard_launcher.model import text
from rankguard_launcher.system import cpython, procfs
from rankguard_launcher.system.procfs import Process

_LONGEST, _MOST_WORKERS = 1 << 16, 128
_OUR_THREADS = ("/_client/connection.py", "/_client/pool.py", "/_servers/shift.py", "<rankguard>")
_DATA_LOADER = "/torch/utils/data/dataloader.py"
_STATES = {"R": "running", "S": "sleeping", "D": "waiting for a device", "T": "stopped"}
_WORLD = ("WORLD_SIZE", "TORCHELASTIC_RUN_ID")
_WORKERS = tuple(
    f"from multiprocessing.{module} import"
    for module in ("spawn", "forkserver", "resource_tracker")
)


def of(family: list[Process], hurry_at: float) -> str:
    """The stacks of its topmost Python process, and of the ranks that it has started. It may block.

    From `hurry_at` on, only main threads are read.
    """
    pythons = (p for p in family if procfs.is_python(p.pid) or cpython.is_cpython(p.pid))
    if not (top := next(pythons, None)):
        return states(family)
    if not (inner := _inner_ranks(top, family[family.index(top) + 1 :])):
        return _stacks(top, family, hurry_at)
    texts = {rank: _stacks(process, [process], hurry_at) for rank, process in inner.items()}
    groups = defaultdict(list)
    for rank in sorted(texts):
        groups[texts[rank].partition("\n\n")[0]].append(rank)
    blocks = [
        f"-- inner {text.ranks(ranks)} --\n{texts[ranks[0]]}"
        for ranks in sorted(groups.values(), key=len)
    ]
    if top not in inner.values():
        blocks.append(f"-- their launcher --\n{_stacks(top, [top], hurry_at=0)}")
    return "\n\n".join(blocks)


def states(family: list[Process], reason: str = "") -> str:
    lines = []
    for process in family[:8]:
        where = procfs.read(process.pid, "wchan").strip("0")
        state = _STATES.get(process.state, "exiting") + (f" in {where}" if where else "")
        lines.append(f"  {process.name}: {state}")
    title = f"no Python stack{f' ({reason})' if reason else ''}; its processes:"
    return "\n".join([title, *lines]) if lines else ""


def _inner_ranks(top: Process, rest: list[Process]) -> dict[int, Process]:
    """By RANK, the Python processes that were given another place than the top one has.

    A worker of a data loader or a pool has the place of its parent, which comes before it.
    """
    first = {_place(top): top}
    for process in rest:
        place = _place(process)
        if place not in first and place[0].isdecimal() and _is_python_program(process):
            first[place] = process
    world = next(iter(first))[1:]
    # A launcher makes a new world. Without one, the top process is a rank among the others.
    places = [place for place in first if place[1:] != world] or list(first)
    ranks = {int(place[0]): first[place] for place in reversed(places) if place[0].isdecimal()}
    return ranks if len(first) > 1 else {}


def _place(process: Process) -> tuple[str, ...]:
    entries = (entry.partition("=") for entry in procfs.read(process.pid, "environ").split("\0"))
    environ = {name: value for name, _, value in entries}
    return environ.get("RANK", "")[:9], *(environ.get(name, "") for name in _WORLD)


def _is_python_program(process: Process) -> bool:
    """And not multiprocessing's, which inherits whatever its parent has put in os.environ."""
    words = procfs.read(process.pid, "cmdline").split("\0")
    return procfs.is_python(process.pid) and not any(word.startswith(_WORKERS) for word in words)


def _stacks(process: Process, family: list[Process], hurry_at: float) -> str:
    try:
        threads = list(_threads(process, hurry_at))
    except cpython.Unreadable as why:
        return states(family, str(why))
    if threads and _DATA_LOADER in threads[0]:
        threads[1:1] = _loaders(process)
    return "\n\n".join(threads) or states(family, "it runs no Python code")


def _loaders(process: Process) -> list[str]:
    """Those of a data loader's workers that fetch or are stopped, and so may be holding it up."""
    workers = []
    for child in procfs.with_descendants([process])[1:_MOST_WORKERS]:
        with contextlib.suppress(cpython.Unreadable, StopIteration, ValueError):
            frames = next(cpython.stacks(child.pid)).frames
            frames = frames[[frame.function for frame in frames].index("_worker_loop") :]
            if child.state == "T" or any(frame.function == "fetch" for frame in frames):
                title = f"data loader worker, pid {child.pid}{', stopped' * (child.state == 'T')}"
                workers.append(_paragraph(title, frames, True))
    return workers[:4]


def _paragraph(title: str, frames: list[cpython.Frame], is_whole: bool) -> str:
    lines = [f"{title} (most recent call last):", *([] if is_whole else ["  ..."])]
    lines += [f'  File "{file}", line {line} in {name}' for file, line, name in frames]
    return "\n".join(map(text.printable, lines))


def _threads(process: Process, hurry_at: float) -> Iterator[str]:
    size = 0
    for number, (frames, is_whole, raised) in enumerate(cpython.stacks(process.pid)):
        if number and (size > _LONGEST or time.monotonic() > hurry_at):
            yield "and more threads"
            return
        if number and any(frame.file.endswith(_OUR_THREADS) for frame in frames):
            continue
        for index, frame in enumerate(frames[:-1]):
            if frame.file.endswith("/_servers/rank.py") and frame.function == "_call":
                frames, is_whole = frames[index + 1 :], True
                break
        if frames or not (is_whole or number):
            paragraph = _paragraph(f"{'another' if number else 'main'} thread", frames, is_whole)
            if raised:  # the main thread's is a paragraph of its own, since ranks compare by that
                title = f"while handling {raised.words.partition(chr(10))[0][:300]}, raised at"
                paragraph += "\n" * (1 if number else 2) + _paragraph(title, raised.frames, True)
            size += len(paragraph)
            yield paragraph
