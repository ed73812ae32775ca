"""The queue of batches from one process of the task to the leader: a file in memory.

Once `append` returns, the batch is safe: it does not matter if the task changes the argument or
exits, or if the leader is not up yet or holds its GIL. The file has no name, and the reader gives
back each page as it goes.

An entry is two lengths, a pickled message, and the parts of a large parcel.
"""

from __future__ import annotations

import mmap
import os
import pickle
import struct

from rankguard._wire import memfd, parcel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LENGTHS = struct.Struct("=QQ")
_RELEASE_EVERY = 1 << 20
_READ_AHEAD = 1 << 14


class SpoolWriter:
    def __init__(self) -> None:
        self.fd = memfd.create("rankguard-spool")
        self._end = 0

    def append(self, message: object, parts: list[memoryview]) -> None:
        """Add a whole entry or, if interrupted or out of memory, none."""
        data = pickle.dumps(message, 5)
        following = sum(map(len, parts))
        head = _LENGTHS.pack(len(data), following) + data
        end, total = self._end, len(head) + following
        try:
            for part in (memoryview(head), *parts):
                while part:
                    written = os.pwrite(self.fd, part, end)
                    end, part = end + written, part[written:]
        finally:
            # The size says what happened even if the exception came between two statements.
            if end == self._end + total or os.fstat(self.fd).st_size == self._end + total:
                self._end += total
            else:
                os.ftruncate(self.fd, self._end)


class SpoolReader:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._position = self._released = self._entry_end = 0
        self._ahead, self._ahead_at = b"", 0
        self._head: Any = None

    def peek(self) -> Any:
        """The next message if all of its entry is there, else None."""
        if self._head is None and not self._take_from_ahead():
            self._ahead, self._ahead_at = (
                os.pread(self._fd, _READ_AHEAD, self._position),
                self._position,
            )
            if len(self._ahead) >= _LENGTHS.size and not self._take_from_ahead():
                self._take_large()
        return self._head

    def _take_from_ahead(self) -> bool:
        """An entry that was read whole is never taken back."""
        body = self._position - self._ahead_at + _LENGTHS.size
        if body > len(self._ahead):
            return False
        length, following = _LENGTHS.unpack_from(self._ahead, body - _LENGTHS.size)
        if following or body + length > len(self._ahead):
            return False
        self._head = pickle.loads(self._ahead[body : body + length])
        self._position = self._entry_end = self._ahead_at + body + length
        return True

    def _take_large(self) -> None:
        # The size comes first, and again last: the writer may take back an entry that is not whole.
        self._ahead, size = b"", os.fstat(self._fd).st_size
        lengths = os.pread(self._fd, _LENGTHS.size, self._position)
        if len(lengths) == _LENGTHS.size:
            length, following = _LENGTHS.unpack(lengths)
            body = self._position + _LENGTHS.size
            if body + length + following <= min(size, os.fstat(self._fd).st_size):
                self._head = pickle.loads(os.pread(self._fd, length, body))
                self._position, self._entry_end = body + length, body + length + following

    def read_into(self, piece: memoryview) -> None:
        """Fill one of the pieces that follow the message."""
        assert piece.nbytes <= parcel.PIECE
        self._advance(self._position + os.preadv(self._fd, [piece], self._position))

    def finish(self) -> None:
        """Move past the entry, whatever was read of it."""
        self._head = None
        self._advance(self._entry_end)

    def close(self) -> None:
        os.close(self._fd)

    def _advance(self, position: int) -> None:
        self._position = position
        length = position - position % mmap.PAGESIZE - self._released
        if length >= _RELEASE_EVERY:
            with mmap.mmap(self._fd, length, offset=self._released) as used:
                used.madvise(mmap.MADV_REMOVE)
            self._released += length
