"""The line of an instruction, from the table in its code object. CPython has had three formats."""

import re
import struct

# From 3.11 on, an entry is a byte with its top bit set, and those after it that have it clear.
_ENTRY = re.compile(rb"[\x80-\xff][\x00-\x7f]*")
_ONE_LINE, _NO_COLUMNS, _LONG, _NOWHERE = 10, 13, 14, 15


def lines_down(minor: int, table: bytes, offset: int) -> int:
    """How far below the code's first line is the instruction at this offset in bytes.

    One that belongs to no line counts as on the line before it.
    """
    end = down = 0
    if minor >= 11:
        for entry in _ENTRY.finditer(table):
            if end > offset:
                break
            end += 2 * (entry[0][0] & 7) + 2
            down += _step(entry[0])
        return down
    for size, step in struct.iter_unpack("Bb", table):
        if end + (size if minor < 10 else 0) > offset:  # before 3.10, the step follows the range
            break
        end += size
        down += 0 if (minor, step) == (10, -128) else step
    return down


def _step(entry: bytes) -> int:
    form = entry[0] >> 3 & 15
    if form not in (_NO_COLUMNS, _LONG):
        return form - _ONE_LINE if _ONE_LINE <= form < _NOWHERE else 0
    number = 0
    for place, byte in enumerate(entry[1:7]):
        number |= (byte & 63) << 6 * place
        if not byte & 64:
            break
    return -(number >> 1) if number & 1 else number >> 1
