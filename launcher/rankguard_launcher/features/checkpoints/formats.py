"""Finding checkpoints, and proving from their formats that some are incomplete. It may block.

    torch.save, Lightning   A zip file, whose directory comes last
    safetensors             Its header gives the file's length
    torch.distributed       A folder of .distcp files. Its .metadata comes last
    Hugging Face's Trainer  A folder checkpoint-N. Its trainer_state.json comes last

Nothing else is judged, and no link is followed.
"""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

ASIDE = ".incomplete"
_DEPTH = 8
_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_SHORTEST_ZIP, _LONGEST_HEADER = 30, 100_000_000
_STATE = "trainer_state.json"
_BEFORE_WEIGHTS = {"config.json", "generation_config.json", "adapter_config.json", "README.md"}


class Found(NamedTuple):
    path: str
    begun_at: float  # when its oldest part was last written
    written_at: float  # and its newest
    is_known: bool = False
    flaw: str = ""


def search(folder: str, attempt_began: float, depth: int = _DEPTH) -> Iterator[Found]:
    with os.scandir(folder) as listing:
        entries = sorted((one for one in listing if one.name != ASIDE), key=lambda one: one.name)
    folders = [one.path for one in entries if one.is_dir(follow_symlinks=False)]
    numbered = [path for path in folders if re.fullmatch(r"checkpoint-\d+", os.path.basename(path))]
    trainers = [path for path in numbered if os.path.exists(os.path.join(path, _STATE))]
    ranks = [len(_ranks(path)) for path in trainers if os.stat(path).st_mtime >= attempt_began]
    yield from (_file(one.path) for one in entries if one.is_file(follow_symlinks=False))
    for path in folders if depth else ():
        parts, names = list(search(path, attempt_began, depth - 1)), set(os.listdir(path))
        flaw = None
        if any(name.endswith(".distcp") for name in names):
            flaw = "" if any(n.endswith(".metadata") for n in names) else "it has no .metadata"
        elif path in numbered:
            is_new = os.stat(path).st_mtime >= attempt_began
            flaw = _flaw_of_trainers(path, names, parts, bool(trainers), max(ranks or [0]) * is_new)
        elif len(names) == len(parts) == 1 and parts[0].flaw:  # an empty folder would mislead too
            flaw = parts[0].flaw
        if flaw is None:
            yield from parts
        else:
            times = [part.written_at for part in parts] or [os.stat(path).st_mtime]
            yield Found(path, min(times), max(times), True, flaw)


def _flaw_of_trainers(
    path: str, names: set[str], parts: list[Found], has_siblings: bool, ranks: int
) -> str | None:
    """None unless it is surely the Trainer's or surely torn. Other scripts use such names too."""
    if torn := next((part for part in parts if part.flaw), None):
        return f"its {os.path.relpath(torn.path, path)} is incomplete"
    if {name for name in names if not name.startswith(".tmp")} <= _BEFORE_WEIGHTS:
        return "it has no weights"
    if _STATE not in names:
        return f"it has no {_STATE}" if has_siblings or "training_args.bin" in names else None
    try:
        with open(os.path.join(path, _STATE), "rb") as file:
            json.load(file)
    except ValueError:
        return f"its {_STATE} is cut short"
    # Each rank writes one, and rank 0 does not wait for that.
    return "it lacks a rank's rng_state file" if len(_ranks(path)) < ranks else ""


def _ranks(path: str) -> list[str]:
    return [name for name in os.listdir(path) if re.fullmatch(r"rng_state_\d+\.pth", name)]


def _file(path: str) -> Found:
    status = os.stat(path)
    is_whole = _is_whole(path, status.st_size)
    flaw = "it is cut short" if is_whole is False else ""
    return Found(path, status.st_mtime, status.st_mtime, is_whole is not None, flaw)


def _is_whole(path: str, size: int) -> bool | None:
    """None for a format that we do not know."""
    with open(path, "rb") as file:
        start = file.read(1024)
        if path.endswith(_SUFFIXES) and size < _SHORTEST_ZIP and b"PK\3\4".startswith(start[:4]):
            return False
        if start.startswith(b"PK\3\4"):
            name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
            return zipfile.is_zipfile(file) if name.endswith(b"/data.pkl") else None
        length = int.from_bytes(start[:8], "little")
        if not path.endswith(".safetensors") or start[8:9] != b"{" or length > _LONGEST_HEADER:
            return None
        if size < 8 + length:
            return False
        file.seek(8)
        try:
            tensors = json.loads(file.read(length))
            ends = [one["data_offsets"][1] for one in tensors.values() if "data_offsets" in one]
            return bool(size >= 8 + length + max(ends, default=0))
        except (ValueError, TypeError, LookupError):
            return None
