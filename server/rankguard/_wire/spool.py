"""The queue of batches from one process of the task to the leader: a file in memory.

Once `append` returns, the batch is safe: it does not matter if the task changes the argument or
exits, or if the leader is not up yet or holds its GIL. The file has no name, and the reader gives
back each page as it goes.

An entry is two lengths, a pickled message, and the parts of a large parcel.

Under `ulimit -f` a file gets full. The entry that does not fit is then written across new files,
which go to the reader on a socket, and the queue goes on in the last of them. A mark at the end of
the full file sends the reader there. It has the form of two lengths: 0, and a serial number.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct

from rankguard._wire import memfd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LENGTHS = struct.Struct("=QQ")
_RELEASE_EVERY = 1 << 20
_READ_AHEAD = 1 << 14
_SEQUEL = struct.Struct("=QQQ")  # the mark's number, how many files it has, where its entry ends
_FILES_AT_ONCE, _FILES_QUEUED = 250, 32


def most_queued() -> int:
    """In bytes. The kernel lets only so many files be on their way."""
    return _FILES_QUEUED * memfd.largest()


class SpoolWriter:
    def __init__(self, sequel: socket.socket) -> None:
        self.fd = memfd.create("rankguard-spool")
        self._sequel, self._end, self._marks = sequel, 0, 0

    def append(self, message: object, parts: list[memoryview]) -> None:
        """Add a whole entry or, if interrupted or out of memory, none."""
        data = pickle.dumps(message, 5)
        following = sum(map(len, parts))
        head = _LENGTHS.pack(len(data), following) + data
        end, total = self._end, len(head) + following
        if end + total > (room := memfd.largest() - _LENGTHS.size):
            self._append_in_new_files([memoryview(head), *parts], room)
            return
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

    def _append_in_new_files(self, parts: list[memoryview], room: int) -> None:
        files: list[int] = []
        end, self._marks = room, self._marks + 1
        try:
            for part in parts:
                while part:
                    if end == room:
                        files.append(memfd.create("rankguard-spool"))
                        end = 0
                    written = os.pwrite(files[-1], part[: room - end], end)
                    end, part = end + written, part[written:]
            for first in range(0, len(files), _FILES_AT_ONCE):
                details = _SEQUEL.pack(self._marks, len(files), end)
                socket.send_fds(self._sequel, [details], files[first : first + _FILES_AT_ONCE])
            os.pwrite(self.fd, _LENGTHS.pack(0, self._marks), self._end)
        except ConnectionError:  # the leader's death is the supervisor's to report
            pass
        finally:
            if os.fstat(self.fd).st_size > self._end:  # the mark is there
                self.fd, files[-1], self._end = files[-1], self.fd, end
            for fd in files:
                os.close(fd)


class SpoolReader:
    def __init__(self, fd: int, sequel: socket.socket) -> None:
        self._fd, self._sequel = fd, sequel
        self._rest: list[int] = []  # the further files of this entry, which ends in the last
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
            if not length:
                self._follow_mark(following)
            elif body + length + following <= min(size, os.fstat(self._fd).st_size):
                self._head = pickle.loads(os.pread(self._fd, length, body))
                self._position, self._entry_end = body + length, body + length + following

    def _follow_mark(self, mark: int) -> None:
        count = 1
        while len(self._rest) < count:
            data, fds, _, _ = socket.recv_fds(self._sequel, _SEQUEL.size, _FILES_AT_ONCE)
            if not fds:
                raise OSError("no descriptor is left for a batch; raise ulimit -n or ulimit -f")
            number, its_count, end = _SEQUEL.unpack(data)
            for fd in fds:  # those of an earlier mark are of an `append` that was cut short
                os.set_inheritable(fd, False) if number == mark else os.close(fd)
            if number == mark:
                self._rest += fds
                count, self._entry_end = its_count, end
        self._next_file()
        self.read_into(lengths := memoryview(bytearray(_LENGTHS.size)))
        self.read_into(message := memoryview(bytearray(_LENGTHS.unpack(lengths)[0])))
        self._head = pickle.loads(message)

    def _next_file(self) -> None:
        os.close(self._fd)
        self._fd, self._position, self._released = self._rest.pop(0), 0, 0
        self._ahead, self._ahead_at = b"", 0

    def read_into(self, piece: memoryview) -> None:
        """Fill one of the pieces that follow the message."""
        while piece:
            if count := os.preadv(self._fd, [piece], self._position):
                self._advance(self._position + count)
                piece = piece[count:]
            else:
                self._next_file()

    def finish(self) -> None:
        """Move past the entry, whatever was read of it."""
        self._head = None
        while self._rest:
            self._next_file()
        self._advance(self._entry_end)

    def close(self) -> None:
        for fd in (self._fd, *self._rest):
            os.close(fd)
        self._sequel.close()

    def _advance(self, position: int) -> None:
        self._position = position
        length = position - position % mmap.PAGESIZE - self._released
        if length >= _RELEASE_EVERY:
            with mmap.mmap(self._fd, length, offset=self._released) as used:
                used.madvise(mmap.MADV_REMOVE)
            self._released += length
