"""Processor and memory use of a rank's processes, for `rankguard status`."""

import contextlib
from collections.abc import Callable

import psutil

from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.procfs import Process


def measure(loop: Loop, family: list[Process], done: Callable[[dict[str, float]], object]) -> None:
    processes = []
    for process in family:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(process.pid))
            processes[-1].cpu_percent()

    def finish() -> None:
        usage = {"cpu_percent": 0.0, "memory_bytes": 0}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                usage["cpu_percent"] += process.cpu_percent()
                usage["memory_bytes"] += process.memory_info().rss
        done(usage)

    loop.later(0.1, finish)
