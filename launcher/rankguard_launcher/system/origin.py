"""Whether this process was started from a prompt."""

import os
from collections.abc import Mapping
from itertools import pairwise

from rankguard_launcher.system import procfs

_VALUED = ("--rcfile", "--init-file", "-o", "-O")


def came_through_prompt(variables: Mapping[str, str | None]) -> bool:
    """Whether these came to us unchanged through an interactive shell. None stands for unset."""
    above = procfs.find(os.getppid())
    while above:
        inherited = procfs.environ_of(above.pid)
        if any(inherited.get(name) != value for name, value in variables.items()):
            return False
        if _is_interactive(above.pid):
            return True
        above = procfs.find(above.parent)
    return False


def _is_interactive(pid: int) -> bool:
    """A shell with no script and no -c, that reads a terminal."""
    words = procfs.read(pid, "cmdline").rstrip("\0").split("\0")
    if os.path.basename(words[0]).lstrip("-") not in procfs.SHELLS:
        return False
    pairs = pairwise(words)
    if any(not word.startswith("-") and before not in _VALUED for before, word in pairs):
        return False
    return procfs.link(pid, "fd/0").startswith(("/dev/pts/", "/dev/tty"))
