"""The files and folders that a standby has looked at, and whether they are still the same."""

import os
import stat
import zlib
from collections.abc import Iterable

_INSTALLED = (b"/site-packages/", b"/dist-packages/", b"/lib/", b"/lib64/")
# They describe the machine, with gauges that are never the same twice.
_GAUGES = (b"/proc/cpuinfo", b"/proc/meminfo", b"/proc/stat", b"/sys/devices/system/")
_PACKAGING = (b"-info", b".egg", b".egg-link", b".pth")
_COMPARED_BYTES = 1 << 20

# How much of a path the standby has seen. The last two are the import system's look into a folder.
IDENTITY, STATUS, CONTENT, MODULES, _TOP_MODULES = range(5)


class Inputs:
    def __init__(self, module_path: Iterable[bytes]) -> None:
        self._seen: dict[tuple[bytes, int], tuple[object, int]] = {}  # each with its step
        self._module_path: set[bytes] = set()
        # Jobs write in these all the time, and libraries only ask whether they are there.
        self._busy: set[bytes] = set()
        self._unsteady: tuple[bytes, int] | None = None
        for folder in (
            b".",
            b"/tmp",
            os.environb.get(b"TMPDIR", b"/tmp"),
            os.path.expanduser(b"~"),
        ):
            self._add_busy(folder)
        self.add_module_path(module_path)

    def add_module_path(self, folders: Iterable[bytes]) -> None:
        for folder in set(map(os.path.abspath, folders)) - self._module_path:
            self._module_path.add(folder)
            self._add_busy(folder)

    def note(self, path: bytes, depth: int, step: int) -> bool:
        """Before the standby looks. Returns whether the path is there."""
        if depth == MODULES and os.path.abspath(path) in self._module_path:
            depth = _TOP_MODULES
        if (path, depth) not in self._seen:
            is_ignored = path.startswith(_GAUGES) or b"/__pycache__" in path
            self._seen[path, depth] = (... if is_ignored else self._look(path, depth)), step
        return self._seen[path, depth][0] is not None

    def confirm_absent(self, path: bytes, step: int) -> None:
        """After it has looked. A file that came and went would leave no other trace."""
        if os.path.lexists(path):
            self._unsteady = self._unsteady or (path, step)

    def changed(self, sought: set[bytes]) -> tuple[bytes, int] | None:
        """The first path that has, with its step. `sought` has the modules that were looked for."""
        for (path, depth), (before, step) in self._seen.items():
            if before is ... or (now := self._look(path, depth)) == before:
                continue
            if (
                depth == STATUS
                and os.path.abspath(path) in self._busy
                and _is_same_file(now, before)
            ):
                continue
            if not (isinstance(now, frozenset) and isinstance(before, frozenset)):
                return path, step
            for name in now ^ before:
                if name.partition(b".")[0] in sought or name.endswith(_PACKAGING):
                    return os.path.join(path, name), 0
        return self._unsteady

    def _add_busy(self, folder: bytes) -> None:
        for path in (os.path.abspath(folder), os.path.realpath(folder)):
            while path not in self._busy:
                self._busy.add(path)
                path = os.path.dirname(path)

    def _look(self, path: bytes, depth: int) -> object:
        """None if nothing is there."""
        link = None
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                link = os.readlink(path)
                status = os.stat(path)
            if depth == _TOP_MODULES:
                return frozenset(os.listdir(path))
            return link, status.st_mode, status.st_ino, self._details(path, depth, status)
        except (FileNotFoundError, NotADirectoryError):
            return link
        except OSError as error:
            return error.errno

    def _details(self, path: bytes, depth: int, status: os.stat_result) -> object:
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if path.startswith((b"/proc", b"/sys", b"/dev/null")):
            stamp = 0, 0, 0  # their times mean nothing
        if stat.S_ISDIR(status.st_mode):
            if depth == MODULES:
                return sorted({*os.listdir(path)} - {b"__pycache__"})
            if depth == CONTENT:
                return stamp, sorted(os.listdir(path))
            return None if depth == IDENTITY else stamp
        if depth == CONTENT and stat.S_ISREG(status.st_mode) and not _is_installed(path):
            # Times are coarse, a write through mmap leaves them alone, and NFS caches them.
            with open(path, "rb") as file:
                return stamp, zlib.crc32(file.read(_COMPARED_BYTES))
        return stamp


def _is_same_file(now: object, before: object) -> bool:
    return isinstance(now, tuple) and isinstance(before, tuple) and now[:-1] == before[:-1]


def _is_installed(path: bytes) -> bool:
    return any(part in path for part in _INSTALLED)
