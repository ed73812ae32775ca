"""Short commands, such as a probe or squeue, run with a time limit while the loop goes on."""

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence

from rankguard_launcher.model import codes
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.tap import Tap, last_lines

_KILL_WAIT = 0.5  # one that waits for a GPU that has hung may never exit

Answer = tuple[int | None, str]  # the exit status, or None if it was late; and its last output


async def run(
    runtime: Runtime,
    argv: Sequence[str],
    environ: Mapping[str, str],
    timeout: float,
    lines: int = 10,
    is_called_off: Callable[[], object] = bool,
) -> Answer:
    """What the command leaves in its group is killed."""

    def kill() -> bool:
        """True once all are gone. One of them may fork just before it is killed."""
        for process in (family := runtime.children.family(pid)):
            process.send(signal.SIGKILL)
        return bool(statuses) and not family

    loop, statuses = runtime.loop, list[int]()
    tap = Tap(loop, kept=max(lines, 100) * 200)
    try:
        fds = {0: runtime.null, 1: tap.writing, 2: tap.writing}
        pid = await runtime.children.spawn(argv, environ, statuses.append, fds)
    except OSError as error:
        tap.close()
        return codes.NOT_FOUND, f"cannot run {argv[0]}: {error.strerror}"
    finally:
        os.close(tap.writing)
    runtime.children.aside.add(pid)
    is_in_time = await loop.until(lambda: statuses or is_called_off(), timeout)
    await loop.until(kill, _KILL_WAIT)
    output = last_lines(tap.tail(), lines)
    tap.close()
    return statuses[0] if statuses and is_in_time else None, output


async def find(runtime: Runtime, argv: Sequence[str], pattern: str) -> re.Match[str] | str:
    """What a query prints, or why it has not printed that."""
    status, output = await run(runtime, argv, os.environ, timeout=30, lines=5000)
    if status == 0 and (found := re.search(pattern, output, re.M)):
        return found
    return output.rpartition("\n")[2] or f"{argv[0]} did not answer"
