"""Writing to a path that the user named, without destroying what is there. See docs/record.md."""

import contextlib
import fcntl
import os
import select
import stat
from collections.abc import Callable

_LARGEST = 1 << 26  # no file of ours is as long, so a longer one is not read


class Destination:
    """A file of ours is replaced whole. A stream gets only the last text, after what it has."""

    def __init__(
        self, path: str, is_ours: Callable[[bytes], bool], replaces_empty: bool = False
    ) -> None:
        """`is_ours` tells by a file's contents whether rankguard wrote it."""
        self.path = path
        self.is_current = False  # whether the latest text can be read back from the path
        self._is_ours, self._replaces_empty = is_ours, replaces_empty
        self._is_stream = self._has_had_last = False

    def write(self, text: str, is_last: bool) -> None:
        """Raises OSError. It may block."""
        try:
            self.is_current = self._write(text, is_last)
        except OSError:
            self.is_current = False
            raise

    def _write(self, text: str, is_last: bool) -> bool:
        if self._has_had_last or (self._is_stream and not is_last):
            return False
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            self._replace(text, None)
            return True
        is_file = stat.S_ISREG(found.st_mode)
        fd = None if self.is_current else _inherited_descriptor(found)
        # An empty file may be a log that tee or srun has opened, and has yet to write to.
        may_be_log = is_file and not found.st_size and not self._replaces_empty
        self._is_stream |= fd is not None or may_be_log or _is_pipe_or_device(found)
        if self._is_stream:
            self._has_had_last = is_last
            if is_last:
                _append(self.path, fd, text.encode(errors="backslashreplace"))
            return False
        if not is_file:
            raise OSError("it is not a file")
        if found.st_size and not (found.st_size < _LARGEST and self._is_ours(read(self.path))):
            raise OSError("it holds something that rankguard did not write, and is left as it is")
        self._replace(text, stat.S_IMODE(found.st_mode))
        return True

    def _replace(self, text: str, mode: int | None) -> None:
        target = os.path.realpath(self.path)
        if mode is None:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        replace(target, text, mode)


def replace(target: str, text: str, mode: int | None = None) -> None:
    """Atomically, and whatever is there. The caller must know that to be ours."""
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
    try:
        with open(fd, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
        os.replace(draft, target)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def read(path: str) -> bytes:
    """Raises OSError, also for what cannot be a file of ours. It never waits for a pipe."""
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        raise OSError("it is not a file")
    if found.st_size >= _LARGEST:
        raise OSError("it is too long")
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _is_pipe_or_device(found: os.stat_result) -> bool:
    return stat.S_ISFIFO(found.st_mode) or stat.S_ISCHR(found.st_mode)


def _inherited_descriptor(found: os.stat_result) -> int | None:
    """The one by which the job writes to this file, whether the path was /dev/stdout or a name."""
    is_private = False
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):  # it has been closed since
            # Files that we opened ourselves may be on a dead server, so only their links are read.
            if not os.get_inheritable(fd):
                link = os.readlink(f"/proc/self/fd/{fd}")
                if link.startswith(("pipe:", "/memfd:")):
                    is_private |= os.path.samestat(found, os.fstat(fd))
            elif os.path.samestat(found, os.fstat(fd)):
                is_launchers = fd > 2 and stat.S_ISSOCK(found.st_mode)  # as PMI's is
                if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE and not is_launchers:
                    return fd
    if is_private:
        raise OSError("the job was not given that descriptor")
    return None


def _append(path: str, inherited: int | None, data: bytes) -> None:
    """An inherited descriptor shares its offset with the job's, so nothing is written over."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY
    fd = os.open(path, flags) if inherited is None else os.dup(inherited)
    try:
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:  # whoever shares the stream has made it non-blocking
                select.select((), (fd,), ())
    finally:
        os.close(fd)
