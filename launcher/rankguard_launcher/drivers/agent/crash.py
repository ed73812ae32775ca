"""The Python stack that faulthandler has printed for a crash, among a rank's last lines."""

import re

_DUMP = r"(?m)^.*Fatal Python error: (Segmentation fault|Bus error|Aborted|Illegal|Floating).*\n"
_THREAD = r"(?m)^(Current thread|Thread) 0x.*\n((?:  .*\n?)+)"


def explain(output: str) -> str:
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
