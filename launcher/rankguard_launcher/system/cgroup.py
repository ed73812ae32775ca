"""The kernel's count of kills for memory in our control group."""

import contextlib
import os

from rankguard_launcher.system import procfs
from rankguard_launcher.system.loop import Loop

_MEMORY = 5.0  # a kill older than twice this is not held against a later SIGKILL


class OomKills:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._newer = oom_kills()
        self._count()

    def rose(self) -> bool:
        return oom_kills() > self._older

    def _count(self) -> None:
        self._older, self._newer = self._newer, oom_kills()
        self._loop.later(_MEMORY, self._count)


def oom_kills() -> int:
    for line in procfs.read(os.getpid(), "cgroup").splitlines():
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
