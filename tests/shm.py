"""The /dev/shm of one test's jobs, and which files they have left in it.

Each test gets a folder of its own, which its jobs see as /dev/shm. A user who is not root needs a
user namespace to mount it. Where the kernel forbids those, the jobs share the machine's /dev/shm.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

FOLDER = Path("/dev/shm")
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _PRIVATE_TREE = 0x1000, 0x44000
_libc = ctypes.CDLL(None, use_errno=True)


def for_one_test():
    return Private() if can_mount() else Shared()


class Private:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="rankguard-test-", dir=FOLDER))
        self.enter = functools.partial(_mount, self.path, os.geteuid() and _user_namespace())

    def left(self):
        return list(self.path.iterdir())

    def close(self):
        shutil.rmtree(self.path)


class Shared:
    """Other tests' jobs use it meanwhile. So a file is left if it stays, and nobody has it open."""

    path = enter = None

    def __init__(self, patience=10):
        self._before, self._patience = set(FOLDER.iterdir()), patience

    def left(self):
        deadline = time.monotonic() + self._patience
        files = self._unused(set(FOLDER.iterdir()) - self._before)
        while files and time.monotonic() < deadline:
            time.sleep(0.05)
            files = self._unused(files)
        return sorted(files)

    def close(self):
        pass

    def _unused(self, paths):
        files = set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if path.lstat().st_uid == os.geteuid() and not path.is_dir():
                    files.add(path)
        for process in psutil.process_iter() if files else ():
            with contextlib.suppress(psutil.Error):
                used = process.memory_maps() + process.open_files()
                files -= {Path(each.path) for each in used}
        return files


@functools.cache
def can_mount():
    try:
        enter = functools.partial(_mount, FOLDER, os.geteuid() and _user_namespace())
        subprocess.run(["true"], preexec_fn=enter)
    except subprocess.SubprocessError:
        return False
    return True


@functools.cache
def _user_namespace():
    """A descriptor of it. All jobs share it, so that they can read each other's /proc files."""
    user, group = os.geteuid(), os.getegid()

    def create():
        _check(_libc.unshare(_NEW_USERS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=create) as holder:
        return os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)


def _mount(folder, user_namespace):
    """Between fork and exec. The exec takes away the privileges that the namespace gives."""
    if user_namespace:
        _check(_libc.setns(user_namespace, _NEW_USERS))
    _check(_libc.unshare(_NEW_MOUNTS))
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_PRIVATE_TREE), None))
    _check(_libc.mount(bytes(folder), bytes(FOLDER), None, ctypes.c_ulong(_BIND), None))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
