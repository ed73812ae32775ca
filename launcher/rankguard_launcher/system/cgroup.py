"""Memory in a process's control group: the kernel's count of kills, and how much is left."""

import contextlib
import math
import re

from rankguard_launcher.system import procfs
from rankguard_launcher.system.loop import Loop

_MEMORY = 5.0  # a kill older than twice this is not held against a later SIGKILL


class OomKills:
    def __init__(self, loop: Loop, pid: int) -> None:
        self._loop, self._pid = loop, pid
        self._newer = oom_kills(self._pid)
        self._count()

    def rose(self) -> bool:
        return oom_kills(self._pid) > self._older

    def close(self) -> None:
        self._timer.cancel()

    def _count(self) -> None:
        self._older, self._newer = self._newer, oom_kills(self._pid)
        self._timer = self._loop.later(_MEMORY, self._count)


def oom_kills(pid: int) -> int:
    for line in procfs.read(pid, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            counters = [f"/sys/fs/cgroup{path}/memory.events"]
        elif "memory" in controllers.split(","):  # a container sees its own group as the root
            counters = [f"/sys/fs/cgroup/memory{at}/memory.oom_control" for at in (path, "")]
        else:
            continue
        for counter in counters:
            with contextlib.suppress(OSError), open(counter) as file:
                return int(dict(map(str.split, file)).get("oom_kill", 0))
    return 0


def memory_left(pid: int) -> float:
    """In bytes, under the tightest limit above it. The page cache counts as free."""
    from pathlib import Path

    available = re.search(r"MemAvailable: *(\d+)", procfs.read(pid, "../meminfo"))
    left = int(available[1]) << 10 if available else math.inf
    for line in procfs.read(pid, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            limit, used = ("limit_in_bytes", "total_rss") if controllers else ("max", "anon")
            for at in (Path(path), *Path(path).parents):
                folder = Path(f"/sys/fs/cgroup/{controllers}{at}")
                with contextlib.suppress(OSError, ValueError, KeyError):
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    left = min(
                        left, int((folder / f"memory.{limit}").read_text()) - int(stat[used])
                    )
    return left
