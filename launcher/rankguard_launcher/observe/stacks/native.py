"""A process's C, C++ and Fortran frames, in words that ranks compare by: with no addresses."""

import os
import re
import signal

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.observe.stacks import debuggers
from rankguard_launcher.observe.stacks.debuggers import Frame
from rankguard_launcher.system import inflight, procfs, short_command
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.procfs import Process

_MPI_CALL = r"P?MPIX?_[A-Z][a-z_]+|p?mpi_[a-z0-9_]+_"
_LINES_READ, _MOST_THREADS = 20_000, 16


class NoStack(Exception):
    """The message says why, and what to do."""


def _program_of(family: list[Process], ranks_input: str) -> Process | None:
    """The one that has loaded MPI; or else the first Python; or else the last of its wrappers."""
    alive = [process for process in family if process.state != "Z"]
    parents = {process.parent for process in alive}
    choices = (
        (one for one in alive if "/libmpi" in procfs.read(one.pid, "maps")),
        (one for one in alive if procfs.is_python(one.pid)),
        (one for one in alive if one.pid not in parents and not _follows(one, ranks_input)),
        alive,
    )
    return next((process for some in choices for process in some), None)


def _follows(process: Process, ranks_input: str) -> bool:
    seen = inflight.Inspected(*process)
    return seen.is_cleaner() or seen.input_pipe() not in ("", ranks_input)


async def stacks(runtime: Parent, family: list[Process], purpose: str, deadline: float) -> str:
    """Unless the user has asked for it, only the main thread's. Empty if the family is gone."""
    if not (process := _program_of(family, runtime.input_name)):
        return ""
    loop, pid, problems = runtime.loop, process.pid, []
    for tool in debuggers.tools(pid, procfs.is_python(pid), main_only=purpose != p.NATIVE):
        if purpose in (p.WARNING, p.STRANDED, p.BEFORE_TERM) and debuggers.would_disturb(pid, tool):
            raise NoStack("reading it would interrupt a system call")
        if loop.now >= deadline:
            raise NoStack("there was no time for it")
        status, output = await short_command.run(
            runtime, tool.argv, debuggers.environ(), deadline - loop.now, _LINES_READ
        )
        if status is None:
            if process.state != "T" and not loop.paused:  # it may have been killed as it attached
                process.send(signal.SIGCONT)
            raise NoStack(f"{tool.name} took too long")
        if (threads := tool.parse(output)).get(pid):
            main, others = threads.pop(pid), dict.fromkeys(map(_lines, threads.values()))
            paragraphs = [f"main thread, native (most recent call last):{_lines(main)}"]
            paragraphs += [f"another thread, native:{lines}" for lines in others if lines]
            return "\n\n".join(paragraphs[:_MOST_THREADS])
        complaint = output.partition("\n")[0].removeprefix(f"{tool.argv[0]}: ")
        problems.append(f"{tool.name}: {complaint[:120]}")
    if not problems:
        raise NoStack("install elfutils (eu-stack) or gdb; for Python, the extra [native]")
    raise NoStack(f"{problems[0]}; {debuggers.what_to_allow()}")


def _lines(frames: list[Frame]) -> str:
    """A rank that waits in MPI spins, so its frames in there differ from look to look."""
    lines: list[str] = []
    for frame in reversed(frames):
        if frame.function.startswith(("__libc_start", "_start")) and not lines:
            continue
        library = os.path.basename(frame.library)
        where = os.path.basename(frame.source) or library
        name = "" if frame.function.startswith("0x") else frame.function  # as py-spy may have it
        lines.append(f"  {name[:200] or '?'} ({where or '?'})")
        if library.startswith("libmpi") or re.fullmatch(_MPI_CALL, frame.function):
            lines[-1] += " [in MPI]"
            break
    return "".join(f"\n{text.printable(line)}" for line in lines)
