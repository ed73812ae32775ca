"""Finding the program that a command names, as its launcher would have."""

import contextlib
import errno
import os
from collections.abc import Mapping

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v

_NOT_ON_PATH = "Check its name and PATH. For rankguard's own commands, see rankguard --help."
_IN_FOLDER = "It is in this folder. Put ./ before it, or its interpreter, such as python."


def resolve(argv: list[str], environ: Mapping[str, str], in_folder: bool) -> list[str]:
    name = argv[0]
    folders = [""] if "/" in name else os.get_exec_path(environ)
    if not (path := _find(name, folders)) and in_folder and (path := _find(name, ["."])):
        argv = [path, *argv[1:]]
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if not (start := file.read(80)).startswith(b"#!") and b"\0" not in start:
            return ["/bin/sh", path, *argv[1:]]  # as execvp runs a script with no #! line
    return argv


def _find(name: str, folders: list[str]) -> str:
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def cannot_run(program: str, error: OSError | ValueError) -> p.Failed:
    if isinstance(error, ProcessLookupError):  # no fault of the command's, so a restart may help
        return p.Failed(v.NODE_LOST, codes.LOST, "rankguard itself was killed as the rank started")
    number = getattr(error, "errno", errno.ENOENT)
    if number == errno.ENOENT and not os.path.exists(program):
        hint = "" if "/" in program else _NOT_ON_PATH
        return p.Failed(v.SETUP_FAILED, codes.NOT_FOUND, f"command not found: {program}", "", hint)
    hints = {
        errno.ENOENT: "Check its #! line." if "/" in program else _IN_FOLDER,
        errno.ENOEXEC: "It may be built for another kind of processor.",
        errno.EAGAIN: "There are too many processes. See ulimit -u.",
        errno.EACCES: "Make it executable, or put its interpreter before it.",
    }
    code, message = (
        codes.NOT_FOUND if number == errno.ENOENT else codes.CANNOT_RUN,
        os.strerror(number),
    )
    return p.Failed(
        v.SETUP_FAILED, code, f"cannot run {program}: {message}", "", hints.get(number, "")
    )
