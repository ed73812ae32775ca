"""Descriptors that lead nowhere, but are of the same kind as a process's standard streams."""

import os
import socket
import stat
import struct
import termios
from fcntl import ioctl

from rankguard._wire import memfd

Kind = tuple[int, tuple[int, int] | None]  # the type of file, and the size if it is a terminal


def kind_of(fd: int) -> Kind:
    size = os.get_terminal_size(fd) if os.isatty(fd) else None
    return stat.S_IFMT(os.fstat(fd).st_mode), size and (size.lines, size.columns)


def make(kind: Kind, is_input: bool) -> list[int]:
    """The stand-in, and then any other end of it, which must stay open for as long."""
    file_type, size = kind
    if size:
        far, near = os.openpty()
        ioctl(near, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
        return [near, far]
    if file_type == stat.S_IFIFO:
        return list(os.pipe())[:: 1 if is_input else -1]
    if file_type == stat.S_IFSOCK:
        return [end.detach() for end in socket.socketpair()]
    if file_type == stat.S_IFREG:
        return [memfd.create("stand-in")]
    return [os.open(os.devnull, os.O_RDWR)]
