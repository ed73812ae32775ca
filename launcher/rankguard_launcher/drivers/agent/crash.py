"""The stack that faulthandler or Open MPI has printed for a crash, among a rank's last lines."""

import re

_DUMP = r"(?m)^.*Fatal Python error: (Segmentation fault|Bus error|Aborted|Illegal|Floating).*\n"
_THREAD = r"(?m)^(Current thread|Thread) 0x.*\n((?:  .*\n?)+)"
_OPEN_MPI = r"(?m)^\[\S+\] \*\*\* Process received signal \*\*\*\n"
_MOST_FRAMES = 20


def explain(output: str) -> str:
    return _of_python(output) or _of_open_mpi(output)


def _of_open_mpi(output: str) -> str:
    """It prints the innermost frame first, so the last lines of output have only the outer ones."""
    *earlier, report = re.split(_OPEN_MPI, output)
    frames = re.findall(r"(?m)^(?:\[\S+\] )?\[ ?\d+\] (.*)", report)
    if not (earlier and frames):
        return ""
    facts = re.findall(r"(?m)^\[\S+\] (Failing at .*)", report)
    shown = [f"  {frame}" for frame in frames[:_MOST_FRAMES]] + ["  ..."] * bool(
        frames[_MOST_FRAMES:]
    )
    before = earlier[-1].strip().splitlines()[-4:]
    return "\n".join(
        [*before, *facts, "thread that crashed (most recent call last):", *shown[::-1]]
    )


def _of_python(output: str) -> str:
    """The lines before it, and the thread that crashed; or, if that is not Python's, the main."""
    if not (dumps := list(re.finditer(_DUMP, output))):
        return ""
    threads = re.findall(_THREAD, output[dumps[-1].end() :])
    threads = [(title, frames) for title, frames in threads if "File" in frames]
    if not threads:
        return ""
    title, frames = next((one for one in threads if one[0] != "Thread"), threads[-1])
    which = "main thread" if title == "Thread" else "thread that crashed"
    before = output[: dumps[-1].start()].strip().splitlines()[-4:]
    return "\n".join([*before, f"{which} (most recent call last):", *frames.splitlines()[::-1]])
