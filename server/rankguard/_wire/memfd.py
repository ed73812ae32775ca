"""A file in memory with no name, so that nothing can be left of it."""

import os
import resource
import sys


def largest() -> int:
    """`ulimit -f` holds for these files too."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def create(label: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    import ctypes  # conda's and other portable Pythons are built for a libc without the call

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), 1)  # MFD_CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
