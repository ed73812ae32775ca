"""How a process was started: with what program and variables, and whether from a prompt."""

import os
from collections.abc import Mapping
from itertools import pairwise

from rankguard_launcher.system import procfs, programs

_SHELLS = (*programs.SHELLS, "csh", "tcsh", "fish")
_VALUED = ("--rcfile", "--init-file", "-o", "-O")


def came_through_prompt(variables: Mapping[str, str | None]) -> bool:
    """Whether these came to us unchanged through an interactive shell. None stands for unset."""
    above = procfs.find(os.getppid())
    while above:
        inherited = environ_of(above.pid)
        if any(inherited.get(name) != value for name, value in variables.items()):
            return False
        if _is_interactive(above.pid):
            return True
        above = procfs.find(above.parent)
    return False


def environ_of(pid: int) -> dict[str, str]:
    """As it was when the process began."""
    return dict(entry.partition("=")[::2] for entry in procfs.read(pid, "environ").split("\0"))


def link(pid: int, name: str) -> str:
    """Where one of a process's links leads; empty if the process is gone."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def _is_interactive(pid: int) -> bool:
    """A shell with no script and no -c, that reads a terminal."""
    words = procfs.read(pid, "cmdline").rstrip("\0").split("\0")
    if os.path.basename(words[0]).lstrip("-") not in _SHELLS:
        return False
    pairs = pairwise(words)
    if any(not word.startswith("-") and before not in _VALUED for before, word in pairs):
        return False
    return link(pid, "fd/0").startswith(("/dev/pts/", "/dev/tty"))
