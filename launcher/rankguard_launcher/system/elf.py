"""What a program or a shared library tells the dynamic linker. Reading runs none of its code."""

import os
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_PT_LOAD, _SHT_DYNAMIC, _SHT_DYNSYM, _DT_NEEDED = 1, 6, 11, 1
_LARGEST_TABLE = 1 << 26


class Elf(NamedTuple):
    """The default is a file that defines and needs nothing."""

    base: int = 0  # the address that the file's first byte was linked for
    names: bytes = b""
    symbols: bytes = b""
    dynamic: bytes = b""

    def address(self, symbol: str, mapped_at: int) -> int | None:
        """Where a symbol that it defines is, in a process that has its first byte at mapped_at."""
        wanted = symbol.encode() + b"\0"
        for name, section, value in self._symbols() if wanted in self.names else ():
            if section and self.names.startswith(wanted, name):
                return mapped_at - self.base + value
        return None

    def undefined(self) -> set[str]:
        """The symbols that it expects of its libraries."""
        return {self._name(name) for name, section, _ in self._symbols() if name and not section}

    def needed(self) -> list[str]:
        """The libraries that it names itself, as `libmpi.so.40`."""
        entries = struct.iter_unpack("<qQ", self.dynamic)
        return [self._name(value) for tag, value in entries if tag == _DT_NEEDED]

    def _symbols(self) -> Iterator[tuple[int, int, int]]:
        return struct.iter_unpack("<I2xHQ8x", self.symbols)

    def _name(self, start: int) -> str:
        return os.fsdecode(self.names[start : self.names.find(b"\0", start)])


def read(path: str) -> Elf:
    """Empty for a script, a static program, and a file that is damaged or cannot be read."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe or a device has effects
            return Elf()
        with open(path, "rb", buffering=0) as file:
            return _parse(file.fileno())
    except (OSError, OverflowError, LookupError, struct.error):
        return Elf()


def _parse(fd: int) -> Elf:
    def table(offset: int, size: int, row: int = 1) -> bytes:
        data = os.pread(fd, min(size, _LARGEST_TABLE), offset)
        return data[: len(data) - len(data) % row]

    header = table(0, 64)
    if not header.startswith(_MAGIC):
        return Elf()
    segments_at, sections_at, segment_count, section_count = struct.unpack("<32xQQ8xH2xH2x", header)
    segments = struct.iter_unpack("<I4xQQ32x", table(segments_at, segment_count * 56))
    bases = [address - offset for kind, offset, address in segments if kind == _PT_LOAD]
    sections = list(struct.iter_unpack("<4xI16xQQI20x", table(sections_at, section_count * 64)))
    by_kind = {kind: (offset, size) for kind, offset, size, _ in sections}
    names = [sections[link][1:3] for kind, _, _, link in sections if kind == _SHT_DYNSYM]
    return Elf(
        min(bases, default=0),
        table(*names[0]),
        table(*by_kind[_SHT_DYNSYM], row=24),
        table(*by_kind[_SHT_DYNAMIC], row=16),
    )
