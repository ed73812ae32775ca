"""Giving an offline W&B run another ending, in the file that `wandb sync` will read.

W&B cannot resume a run offline, and heeds only a file's first exit. No public interface can change
that exit, so without this a crashed run would be synced as finished. We write only to a file whose
header and checksums are as we know them. The file is a LevelDB log after a header of W&B's own:
blocks of chunks, of which one or several make a record.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from wandb.proto.wandb_internal_pb2 import Record

_HEADER = b":W&B\xe1\xbe\x00"  # the last byte is the format's version
_CHUNK = struct.Struct("<IHB")  # checksum, length and kind
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_BLOCK = 32768
_TAIL = 256 * _BLOCK  # only this much is read, of a file that may have gigabytes


def end(run: dict[str, Any], summary: dict[str, Any], exit_code: int) -> None:
    with open(run["file"], "r+b") as file:
        if file.read(len(_HEADER)) not in (_HEADER, b""):
            raise ValueError(f"{file.name} has a format that this rankguard does not know")
        start = max(0, file.seek(0, os.SEEK_END) - _TAIL) // _BLOCK * _BLOCK
        found = list(_records(file, start))
        if start and not found:
            raise ValueError(f"{file.name} is damaged")
        kinds = [record.WhichOneof("record_type") for record, _ in found]
        kept = kinds.index("exit") if "exit" in kinds else len(found)
        exit_, *later = [record for record, _ in found[kept:]] or [Record()]
        exit_.exit.exit_code = exit_code
        added = [Record()]
        for key, value in summary.items():
            added[0].summary.update.add(key=key, value_json=json.dumps(value))
        if not start and "run" not in kinds:  # it was killed before its first write to the file
            added.insert(0, _beginning(run))
        at = found[kept - 1][1] if kept else start
        tail = bytearray(b"" if at else _HEADER)
        for record in (*added, exit_, *later):
            tail += _chunks(at + len(tail), record.SerializeToString())
        _replace_tail(file.fileno(), at, bytes(tail))


def _replace_tail(fd: int, at: int, tail: bytes) -> None:
    """What is past the old end goes first, so that a full disk leaves the file as it was."""
    size = os.fstat(fd).st_size
    more = tail[size - at :]
    try:
        while more:
            more = more[os.pwrite(fd, more, at + len(tail) - len(more)) :]
        os.fsync(fd)  # NFS tells of a full disk only now
    except OSError:
        os.ftruncate(fd, size)
        raise
    os.pwrite(fd, tail[: size - at], at)
    os.ftruncate(fd, at + len(tail))


def _beginning(run: dict[str, Any]) -> Any:
    record = Record()
    record.run.run_id, record.run.display_name = run["id"], run["name"] or ""
    record.run.entity, record.run.project = run["entity"] or "", run["project"] or ""
    record.run.start_time.FromSeconds(int(run["began_at"]))
    return record


def _records(file: BinaryIO, start: int) -> Iterator[tuple[Any, int]]:
    """Each whole one, and where it ends. A writer that was killed may have left half of one."""
    file.seek(start or len(_HEADER))
    parts: list[bytes] = []
    while True:
        if (room := -file.tell() % _BLOCK) < _CHUNK.size:
            file.read(room)
        if len(head := file.read(_CHUNK.size)) < _CHUNK.size:
            return
        checksum, length, kind = _CHUNK.unpack(head)
        if len(data := file.read(length)) < length:
            return
        if checksum != _checksum(kind, data):
            raise ValueError(f"{file.name} is damaged")
        parts = [data] if kind in (_WHOLE, _FIRST) else parts and [*parts, data]
        if parts and kind in (_WHOLE, _LAST):
            yield Record.FromString(b"".join(parts)), file.tell()


def _chunks(at: int, data: bytes) -> bytes:
    """One record, for that place in the file."""
    chunks, kinds = b"", (_WHOLE, _FIRST)
    while data:
        if (room := -(at + len(chunks)) % _BLOCK) < _CHUNK.size:
            chunks, room = chunks + bytes(room), _BLOCK
        part, data = data[: room - _CHUNK.size], data[room - _CHUNK.size :]
        kind, kinds = kinds[bool(data)], (_LAST, _MIDDLE)
        chunks += _CHUNK.pack(_checksum(kind, part), len(part), kind) + part
    return chunks


def _checksum(kind: int, data: bytes) -> int:
    return zlib.crc32(bytes([kind]) + data)
