"""A ticket is the hub's address and key. Supervisors inherit it, or find it in a private file."""

import contextlib
import json
import os
import socket
from collections.abc import Mapping

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.sites.placement import Place

VARIABLE = "SLURM_RANKGUARD_TICKET"  # srun passes SLURM_* on, even with --export=NONE
# So does Open MPI with OMPI_*. Its -x would clash with a user's mca_base_env_list.
VARIABLES = (VARIABLE, "OMPI_RANKGUARD_TICKET")


def issue(address: "net.Address", key: bytes) -> str:
    return json.dumps({"address": address, "key": key.hex(), "release": __version__})


def is_of_first_release(ticket: str) -> bool:
    """Its hub cannot take a field that it does not know, and so cannot say what is wrong."""
    return "release" not in json.loads(ticket)


def dial(ticket: str, timeout: float) -> socket.socket:
    try:
        contents = json.loads(ticket)
        address, key = contents["address"], bytes.fromhex(contents["key"])
    except (ValueError, KeyError, TypeError):
        raise OSError("its address file is damaged") from None
    return net.dial(address, key, timeout)


def publish(path: str, ticket: str) -> None:
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(ticket)
        os.replace(draft, path)
    finally:
        withdraw(draft)


def withdraw(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def fetch(path: str) -> str:
    # Opening the folder makes NFS forget that the file was missing a moment ago.
    os.close(os.open(os.path.dirname(path), os.O_RDONLY))
    with open(path) as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        return file.read()


def launch_name(place: Place, environ: Mapping[str, str]) -> str:
    """A name that all ranks of one launch share, and no other launch that runs now.

    A file of this name may be left from an earlier launch. That is harmless: its key opens nothing.
    """
    if place.launcher == "slurm":
        names = ["CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT"]
        parts = [environ.get(f"SLURM_{name}", "0") for name in names]
    elif place.launcher == "openmpi":  # before version 5 the namespace has only 16 bits
        names = ["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]
        parts = [environ.get(name, "")[:64] for name in names]
    else:
        from rankguard_launcher.sites import pmi

        parts = [pmi.kvs_name(environ)]
    return "".join(c if c.isalnum() else "-" for c in "-".join([place.launcher, *parts]))[:200]
