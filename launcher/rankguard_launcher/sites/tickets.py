"""A ticket is the hub's address and key. Agents inherit it, or find it in a private file.

A file may be left from an earlier launch of the same name. That is harmless: its key opens nothing.
"""

import contextlib
import errno
import json
import os
import socket
import stat

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.system import files

VARIABLE = "SLURM_RANKGUARD_TICKET"  # srun passes SLURM_* on, even with --export=NONE
# So does Open MPI with OMPI_*. Its -x would clash with a user's mca_base_env_list.
VARIABLES = (VARIABLE, "OMPI_RANKGUARD_TICKET")
_BEGINNING = b'{"address": '


def issue(address: "net.Address", key: bytes, timeout: float = 0) -> str:
    """`timeout` is for how long an agent that has inherited it may try to reach the hub."""
    fields = {"address": address, "key": key.hex(), "release": __version__, "timeout": timeout}
    return json.dumps(fields)


def timeout_of(ticket: str) -> float:
    return float(json.loads(ticket)["timeout"])


def read(ticket: str) -> tuple["net.Address", bytes]:
    try:
        contents = json.loads(ticket)
        return contents["address"], bytes.fromhex(contents["key"])
    except (ValueError, KeyError, TypeError):
        raise OSError("its address file is damaged") from None


def dial(ticket: str, timeout: float) -> socket.socket:
    return net.dial(*read(ticket), timeout)


def publish(path: str, ticket: str) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # none, or another user's
        if not _is_ticket(path):
            raise FileExistsError(errno.EEXIST, "it holds something that rankguard did not write")
    files.replace(path, ticket, 0o600)


def withdraw(path: str) -> None:
    with contextlib.suppress(OSError):
        if _is_ticket(path):
            os.unlink(path)


def _is_ticket(path: str) -> bool:
    """A host that crashed may have left only its beginning, or an empty file."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        return False
    with open(path, "rb", buffering=0) as file:
        return _BEGINNING.startswith(file.read(len(_BEGINNING)))


def fetch(path: str) -> str:
    # Opening the folder makes NFS forget that the file was missing a moment ago.
    os.close(os.open(os.path.dirname(path), os.O_RDONLY))
    with open(path) as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        return file.read()
