"""Deleting old records. The folder may hold the user's files too, so each must prove to be ours."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator

from rankguard_launcher.sinks import store
from rankguard_launcher.system import files

_ABANDONED_AFTER = 90 * 86400  # a ticket this old is not of a running job
_BESIDE = (store.TICKET, store.TRACE, store.STACKS, store.TRACKERS, store.WANDB, store.HOOK)


def steps(state_dir: str) -> Iterator[str]:
    """Yields each old job's id once it is dealt with. Raises OSError."""
    if len(names := store.names(state_dir)) <= store.KEPT:
        return
    present = set(names)
    for job_id in list(filter(store.is_id, store.ids_among(names)))[: -store.KEPT]:
        with contextlib.suppress(OSError):
            _prune(store.path(state_dir, job_id, ""), present)
        yield job_id


def _prune(stem: str, present: set[str]) -> None:
    job_id, record = os.path.basename(stem), stem + store.RECORD
    beside = [suffix for suffix in _BESIDE if job_id + suffix in present]
    if store.TICKET in beside and _age(stem + store.TICKET) < _ABANDONED_AFTER:
        return
    if not (_is(stat.S_IFREG, record) and store.is_record(files.read(record), job_id)):
        return
    if job_id + store.FLIGHT in present and _is(stat.S_IFDIR, folder := stem + store.FLIGHT):
        for name in os.listdir(folder):
            if re.fullmatch(r"rank_([0-9]+|None)", name):
                _remove(os.path.join(folder, name))
        with contextlib.suppress(OSError):  # it holds something else too
            os.rmdir(folder)
    for suffix in beside:
        _remove(stem + suffix)
    os.unlink(record)  # last, since it is the proof for the others


def _age(path: str) -> float:
    return time.time() - os.stat(path).st_mtime


def _is(kind: int, path: str) -> bool:
    """We make no links, so a link is of no kind."""
    return stat.S_IFMT(os.lstat(path).st_mode) == kind


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        if _is(stat.S_IFREG, path):
            os.unlink(path)
