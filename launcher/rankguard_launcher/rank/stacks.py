"""Python stacks, from processes that may hold the GIL or be blocked in C.

The start-up hook has pointed faulthandler at a connection to us. Only such callers are signalled.
"""

import os
import re
import signal
from collections.abc import Callable, Iterable

from rankguard_launcher.system import procfs
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.procfs import Process

SIGNAL = signal.SIGRTMIN + 9
_QUIET, _LIMIT = 0.05, 0.6  # a dump has no end mark
_KEPT = 1 << 16


class Stacks:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._dumps: dict[int, bytearray] = {}

    def attach(self, link: Link, pid: int) -> None:
        def closed() -> None:
            if self._dumps.get(pid) is dump:  # after an exec, the pid may have called again
                del self._dumps[pid]

        dump = self._dumps[pid] = bytearray()
        link.on_data = lambda data: dump.extend(data[: max(0, _KEPT - len(dump))])
        link.on_close = closed

    def is_below_python(self, pid: int) -> bool:
        """Whether a Python process of the job started this one, and so answers for it."""
        process = procfs.find(pid)
        while process and process.parent not in (os.getpid(), *self._dumps):
            process = procfs.find(process.parent)
        return bool(process and process.parent in self._dumps)

    def collect(
        self, families: dict[str, list[Process]], done: Callable[[dict[str, str]], object]
    ) -> None:
        """One stack for each family: that of its topmost Python process, or else its state."""
        chosen = {name: self._choose(family) for name, family in families.items()}
        dumps = {name: self._dumps[process.pid] for name, process in chosen.items() if process}
        for name, dump in dumps.items():
            dump.clear()
            chosen[name].send(SIGNAL)  # type: ignore[union-attr]
        give_up_at = self._loop.now + _LIMIT

        def look(before: list[int]) -> None:
            sizes = [len(dump) for dump in dumps.values()]
            if (sizes != before or not all(sizes)) and self._loop.now < give_up_at:
                self._loop.later(_QUIET, lambda: look(sizes))
                return
            texts = {name: _tidy(dump.decode(errors="replace")) for name, dump in dumps.items()}
            done({name: texts.get(name) or _states(families[name]) for name in families})

        look([])

    def _choose(self, family: list[Process]) -> Process | None:
        able = (p for p in family if p.pid in self._dumps and p.state != "T")
        return next((process for process in able if process.has("SigCgt", SIGNAL)), None)


def _tidy(dump: str) -> str:
    """Main thread first, frames as in a traceback, and no thread ids, so that ranks compare."""
    threads = []
    for number, thread in enumerate(reversed(dump.strip().split("\n\n"))):
        frames = [line for line in reversed(thread.split("\n")) if line.startswith("  ")]
        if number and any("/rankguard/_connection.py" in frame for frame in frames):
            continue
        inner = [
            n for n, frame in enumerate(frames) if re.search(r'/rankguard/_rank.py".* call$', frame)
        ]
        frames = frames[inner[0] + 1 :] or frames if inner else frames
        title = "another thread" if number else "main thread"
        threads += ["\n".join([f"{title} (most recent call last):", *frames])] if frames else []
    return "\n\n".join(threads)


def _states(family: Iterable[Process]) -> str:
    states = {"R": "running", "S": "sleeping", "D": "waiting for a device", "T": "stopped"}
    lines = []
    for process in list(family)[:8]:
        where = procfs.read(process.pid, "wchan").strip("0")
        state = states.get(process.state, "exiting") + (f" in {where}" if where else "")
        lines.append(f"  {process.name}: {state}")
    return "\n".join(["no Python stack; its processes:", *lines]) if lines else ""
