"""srun's options that run each task in a container: pyxis's, and Slurm's own --container.

Our Python is not in the image, so there a task runs the image's own rankguard as its thin parent.
"""

import os
import sys
from collections.abc import Mapping

from rankguard_launcher.model import codes
from rankguard_launcher.sites.launchline import CommandLine
from rankguard_launcher.system import python

_OPTIONS = ("container", "container-image", "container-name")
_VARIABLES = ("PYXIS_CONTAINER_IMAGE", "PYXIS_CONTAINER_NAME", "SLURM_CONTAINER")
# Its arguments are a file of ours, and then the thin parent as this host would run it.
_SCRIPT = f"""\
command -v rankguard >/dev/null && exec rankguard --as-task
[ -e "$1" ] && [ -x "$2" ] && shift && exec "$@"
[ "$SLURM_LOCALID" = 0 ] && echo "rankguard: the container has no rankguard on its PATH. \
Install rankguard in the image, or mount $0 into the container." >&2
exit {codes.CANNOT_START}"""


def is_asked_for(line: CommandLine, environ: Mapping[str, str]) -> bool:
    return any(one.name in _OPTIONS for one in line.options) or any(map(environ.get, _VARIABLES))


def thin_parent() -> list[str]:
    ours = os.path.abspath(python.__file__)
    return ["/bin/sh", "-c", _SCRIPT, sys.prefix, ours, *python.thin_parent("main", "0")]


def without(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in _VARIABLES}
