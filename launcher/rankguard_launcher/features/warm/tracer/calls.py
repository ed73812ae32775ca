"""Which system calls a standby may make: those that nothing outside it can notice.

A call that is not known here is refused, so a mistake costs a cold start and nothing else.
"""

import ctypes
import fcntl
import os
import socket
import stat
import sys
import termios
from functools import partial

from rankguard_launcher.features.warm import syscalls
from rankguard_launcher.features.warm.ptrace import Traced
from rankguard_launcher.features.warm.tracer.inputs import (
    CONTENT,
    IDENTITY,
    MODULES,
    STATUS,
    Inputs,
)

_WORKING_FOLDER = -100
_CLONE_THREAD = 0x10000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_DEVICES = (b"/dev/null", b"/dev/zero", b"/dev/random", b"/dev/urandom")
_DESCRIPTORS = (b"/dev/std", b"/dev/fd/", b"/proc/self/fd/", b"/proc/self/cwd", b"/proc/self/root")
_USER_DATABASES = (b"/var/run/nscd/", b"/run/nscd/", b"/var/lib/sss/", b"/run/systemd/userdb/")
_TCGETS2 = 0x802C542A
_QUESTIONS = {
    "ioctl": (termios.TCGETS, _TCGETS2, termios.TIOCGWINSZ),
    "fcntl": (fcntl.F_GETFD, fcntl.F_GETFL),
}
_PRIVATE_COMMANDS = {
    "ioctl": (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO),
    "fcntl": (fcntl.F_SETFD, fcntl.F_SETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC),
}
_TELL = [0, os.SEEK_CUR]
_PRCTL_OF_NAMES = (15, 16, 0x53564D41)  # of threads, and of areas of memory
_MOST_PRINTED = 16_000  # bytes. Nobody reads the standby's streams, so more might block it


class Refused(Exception):
    """It says what the standby was about to do."""


class Calls:
    def __init__(self, traced: Traced, inputs: Inputs, lines: list[int]) -> None:
        """`lines` are the standby's descriptors that lead to us and to its supervisor."""
        self.step, self.subject = 0, "Python"  # the number of the import, and its module
        self.lists_modules = False  # it is the import system that lists folders now
        self.printed: list[tuple[int, bytes]] = []
        self._traced, self._inputs = traced, inputs
        self._inherited = set(map(int, os.listdir(f"/proc/{traced.pid}/fd"))) - {*lines}
        self._own = b"/proc/self/", b"/proc/thread-self/", b"/proc/%d/" % traced.pid
        self._made = b""  # the folder that the last call tried to make

    def judge(self, thread: int, name: str, arguments: list[int]) -> None:
        """Raises Refused."""
        if name in syscalls.ON_PATH:
            self._on_path(thread, name, arguments)
        elif name in syscalls.ON_DESCRIPTOR:
            self._on_descriptor(name, _signed(arguments[0]), arguments)
        elif name in ("clone", "clone3", "fork", "vfork"):
            flags = arguments[0] if name == "clone" else 0
            if name == "clone3":
                flags = int.from_bytes(self._traced.read(arguments[0], 8), sys.byteorder)
            if not flags & _CLONE_THREAD:
                raise Refused("starts a process")
        elif name in ("nanosleep", "clock_nanosleep", "select", "pselect6"):
            if thread != self._traced.pid:
                raise Refused("starts a thread that keeps running")
        elif name == "fault":
            raise Refused("crashes")
        elif not self._is_private(name, arguments):
            raise Refused(f"makes the system call {name}")

    def _is_private(self, name: str, arguments: list[int]) -> bool:
        match name:
            case "prlimit64":
                return not arguments[2]
            case "prctl":
                return _signed(arguments[0]) in _PRCTL_OF_NAMES
            case "sched_setaffinity":
                return _signed(arguments[0]) in (0, *self._traced.threads)
        return False

    def _on_path(self, thread: int, name: str, arguments: list[int]) -> None:
        folder = _WORKING_FOLDER
        if name in syscalls.FROM_FOLDER:
            folder, arguments = _signed(arguments[0]), arguments[1:]
        path = self._traced.text(arguments[0])
        if not path:  # it asks about a descriptor
            return
        if folder != _WORKING_FOLDER and not path.startswith(b"/"):
            path = os.path.join(os.readlink(b"/proc/%d/fd/%d" % (self._traced.pid, folder)), path)
        depth, self._made = IDENTITY if path == self._made else STATUS, b""
        if name.startswith("open"):
            self._judge_open(path, arguments[1])
            depth = MODULES if self.lists_modules else CONTENT
        elif name.startswith("mkdir"):
            if not os.path.isdir(path):
                raise Refused(f"makes the folder {os.fsdecode(path)}")
            depth, self._made = IDENTITY, path
        elif name == "statfs" and not path.startswith((b"/sys/", b"/selinux")):
            raise Refused("asks for the free space on a disk")
        is_own = (path + b"/").startswith(self._own)
        if not is_own and not self._inputs.note(path, depth, self.step):
            self._traced.after_call[thread] = partial(self._inputs.confirm_absent, path, self.step)

    def _judge_open(self, path: bytes, flags: int) -> None:
        if path in _DEVICES:
            return
        if flags & _WRITING:
            raise Refused(f"writes {os.fsdecode(path)}")
        try:
            kind = stat.S_IFMT(os.stat(path).st_mode)
        except OSError:
            kind = stat.S_IFREG
        if path.startswith(_DESCRIPTORS) or kind not in (stat.S_IFREG, stat.S_IFDIR):
            raise Refused(f"opens {os.fsdecode(path)}")

    def _on_descriptor(self, name: str, fd: int, arguments: list[int]) -> None:
        command = arguments[1] & 0xFFFFFFFF
        if command in _QUESTIONS.get(name, ()) or (name == "lseek" and arguments[1:3] == _TELL):
            return
        if name == "write" and fd in (1, 2):
            if arguments[2] + sum(len(data) for _, data in self.printed) > _MOST_PRINTED:
                raise Refused("prints too much")
            self.printed.append((fd, self._traced.read(arguments[1], arguments[2])))
        elif fd in self._inherited:
            raise Refused(f"uses descriptor {fd}, for {name}")
        elif name in _PRIVATE_COMMANDS and command not in _PRIVATE_COMMANDS[name]:
            raise Refused("locks or controls a file")
        elif name in ("bind", "connect"):
            self._judge_address(name, self._traced.read(arguments[1], _signed(arguments[2])))
        elif name == "sendto" and arguments[4]:
            raise Refused("uses a socket")

    def _judge_address(self, name: str, address: bytes) -> None:
        family = int.from_bytes(address[:2], sys.byteorder)
        if name == "bind":  # to any free port, as libraries do to learn whether IPv6 works
            is_harmless = family in (socket.AF_INET, socket.AF_INET6) and address[2:4] == b"\0\0"
        else:
            is_harmless = family == socket.AF_UNIX and address[2:].startswith(_USER_DATABASES)
        if not is_harmless:
            raise Refused("uses a socket")


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value
