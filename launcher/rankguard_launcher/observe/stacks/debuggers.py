"""The tools that can show another process's native stack: how to run each, and to read its answer.

Each stops the process for a moment, as a debugger does.
"""

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rankguard_launcher.system import procfs, programs

_MOST_FRAMES = "100"
# After any stop, these calls fail with EINTR, which a program need not expect: see signal(7).
_FRAGILE = (
    *("ep_poll", "do_epoll_wait", "do_sigtimedwait", "do_semtimedop", "read_events"),
    *("sk_wait_data", "inet_csk_accept", "unix_stream", "__skb_wait"),  # if they have a timeout
)


class Frame(NamedTuple):
    function: str
    source: str = ""  # file:line
    library: str = ""


Threads = dict[int, list[Frame]]  # by thread id; the most recent call first


class Tool(NamedTuple):
    name: str
    argv: list[str]
    parse: Callable[[str], Threads]


def tools(pid: int, is_python: bool, main_only: bool) -> Iterator[Tool]:
    """Those that are installed, the best first."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    one = ["-1"] if main_only else []
    quiet = ["set auto-load off", "set print frame-arguments none", "set print address off"]
    gdb = ["-nx", "-batch", *(f"-iex={setting}" for setting in quiet), "-p", str(pid)]
    known = [
        Tool("py-spy", ["dump", "--native", "--json", "--pid", str(pid)], _of_py_spy),
        Tool("eu-stack", [*one, "-s", "-m", "-n", _MOST_FRAMES, "-p", str(pid)], _of_eu_stack),
        Tool("gdb", [*gdb, f"-ex=thread apply {'1' if one else 'all'} bt {_MOST_FRAMES}"], _of_gdb),
    ]
    for tool in known[not is_python :]:
        if path := programs.find(tool.name, folders):
            yield tool._replace(argv=[path, *tool.argv])


def environ() -> dict[str, str]:
    """Nothing of the job's: its libraries are not for these tools, which must fetch no symbols."""
    return {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}


def would_disturb(pid: int, tool: Tool) -> bool:
    """Whether to stop the threads that it stops could make a system call fail."""
    files = ["wchan"] if "-1" in tool.argv else glob.glob("task/*/wchan", root_dir=f"/proc/{pid}")
    return any(procfs.read(pid, file).startswith(_FRAGILE) for file in files)


def what_to_allow() -> str:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            scope = file.read().strip()
    except OSError:
        scope = "0"
    if scope != "0":
        return f"kernel.yama.ptrace_scope is {scope}, and must be 0"
    return "allow ptrace (CAP_SYS_PTRACE, in a container), and detach any other debugger"


def _of_py_spy(output: str) -> Threads:
    try:
        return {
            thread["os_thread_id"]: [
                Frame(f["name"], f"{f['filename']}:{f['line']}" if f["line"] else "", f["filename"])
                for f in thread["frames"]
            ]
            for thread in json.loads(output)
        }
    except (ValueError, LookupError, TypeError):
        return {}


def _of_eu_stack(output: str) -> Threads:
    frame = r"(?m)^#\d+ +0x\w+ ?(.*?) ?- (\S.*)(?:\n +(.*?:\d+)(?::\d+)?$)?"
    return {
        thread: [Frame(name.strip(), at, file) for name, file, at in re.findall(frame, text)]
        for thread, text in _sections(r"(?m)^TID (\d+):", output)
    }


def _of_gdb(output: str) -> Threads:
    frame = r"(?m)^#\d+ +(?:0x\w+ in )?(.*) \([^()]*\)(?: at (.*)| from (.*))?$"
    return {
        thread: [Frame(name.strip("?"), at, file) for name, at, file in re.findall(frame, text)]
        for thread, text in _sections(r"(?m)^Thread \d+ .*?(?:LWP|process) (\d+)", output)
    }


def _sections(title: str, output: str) -> Iterator[tuple[int, str]]:
    _, *parts = re.split(title, output)
    return zip(map(int, parts[::2]), parts[1::2], strict=True)
