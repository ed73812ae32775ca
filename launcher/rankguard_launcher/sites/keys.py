"""The secret by which hosts that meet at an endpoint know each other."""

import contextlib
import hmac
import os
from collections.abc import MutableMapping
from typing import NamedTuple

from rankguard_launcher.model.text import Refusal

VARIABLE, FILE_VARIABLE = "RANKGUARD_KEY", "RANKGUARD_KEY_FILE"
HOW = (
    "Make one with `openssl rand -hex 32`, and give it to every host in RANKGUARD_KEY, or in a "
    "file that RANKGUARD_KEY_FILE names. Or set --state-dir to a folder that all hosts share."
)
_LONGEST = 65536
_LOCAL_DISKS = ("btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")


class Key(NamedTuple):
    secret: bytes
    is_given: bool = True  # False: it is the state folder's


def derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")


def find(environ: MutableMapping[str, str], state_dir: str | None, may_be_local: bool) -> Key:
    """The job's programs do not get the variable, since some log all that they have."""
    if secret := environ.pop(VARIABLE, "").strip():
        return Key(os.fsencode(secret))
    if path := environ.get(FILE_VARIABLE, "").strip():
        return Key(_read(os.path.expanduser(path), FILE_VARIABLE))
    if not state_dir or not (may_be_local or _may_be_shared(state_dir)):
        raise Refusal(f"hosts that meet at an endpoint need a key, and there is none. {HOW}")
    path = os.path.join(state_dir, "key")
    try:
        if not os.path.exists(path):
            _create(path)
    except OSError as error:
        raise Refusal(
            f"there is no key, and {path} cannot be made: {error.strerror}. {HOW}"
        ) from None
    if os.stat(path).st_uid != os.geteuid():
        raise Refusal(f"the key {path} belongs to another user. {HOW}")
    return Key(_read(path, "the key"), is_given=False)


def _read(path: str, what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            secret = file.read(_LONGEST + 1)
    except OSError as error:
        raise Refusal(f"{what}: cannot read {path}: {error.strerror}") from None
    if not secret.strip() or len(secret) > _LONGEST:
        raise Refusal(f"{what}: {path} is empty, or longer than 64 KiB. {HOW}")
    return secret.strip()


def _create(path: str) -> None:
    """Of several hosts that do this at once, one wins."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(os.urandom(32).hex())
    try:
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)


def _may_be_shared(folder: str) -> bool:
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        kinds = {point: kind for _, point, kind, *_ in map(str.split, mounts)}
    path = os.path.realpath(folder)
    while path not in kinds and path != "/":
        path = os.path.dirname(path)
    return kinds.get(path) not in _LOCAL_DISKS
