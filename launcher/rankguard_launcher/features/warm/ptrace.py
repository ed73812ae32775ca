"""Stopping another process before each of its system calls, on all of its threads."""

import ctypes
import os
import platform
import signal
from collections.abc import Callable, Iterator

from rankguard_launcher.features.warm import syscalls

_DETACH, _SYSCALL, _SEIZE, _INTERRUPT, _GET_CALL = 17, 24, 0x4206, 0x4207, 0x420E
_OPTIONS = 0x1 | 0x8 | 0x100000  # mark the stops at calls; follow threads; kill it if we die
_ALL_THREADS = 0x40000000
_AT_CALL = signal.SIGTRAP | 0x80
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = (ctypes.c_long,) * 4


class Traced:
    """If we exit without `release`, the process is killed, and its present call never runs.

    Signals are kept from it. Raises OSError where the system does not allow tracing.
    """

    def __init__(self, pid: int) -> None:
        self.pid, self.threads = pid, {pid}
        self.after_call: dict[int, Callable[[], object]] = {}  # by thread, for its present call
        self._names = syscalls.names(platform.machine())
        self._stopped = pid
        _ask(_SEIZE, pid, 0, _OPTIONS)
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        _ask(_INTERRUPT, pid)

    def calls(self) -> Iterator[tuple[int, str, list[int]]]:
        """Each call's thread, name and arguments. It runs when the next one is asked for."""
        facts = (ctypes.c_uint64 * 11)()
        size, address = ctypes.sizeof(facts), ctypes.addressof(facts)
        inside: set[int] = set()  # threads whose next stop is the end of a call
        while True:
            thread, status = os.waitpid(-1, _ALL_THREADS)
            if not os.WIFSTOPPED(status):
                self.threads.discard(thread)
                if thread == self.pid:
                    return
                continue
            if status >> 8 != _AT_CALL:
                self.threads.add(thread)
                if status >> 8 in _FAULTS:
                    yield thread, "fault", []
            elif thread in inside:
                inside.remove(thread)
                if thread in self.after_call:
                    self.after_call.pop(thread)()
            else:
                _ask(_GET_CALL, thread, size, address)
                inside.add(thread)
                self._stopped = thread
                yield thread, self._names.get(facts[3]) or f"number {facts[3]}", facts[4:10]
            _ptrace(_SYSCALL, thread, 0, 0)

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._memory, size, address) if address else b""

    def text(self, address: int) -> bytes:
        text, end, _ = self.read(address, 256).partition(b"\0")
        return text if end else self.read(address, 4096).partition(b"\0")[0]

    def release(self) -> None:
        """While it waits at a call. Only a thread that is stopped can be let go."""
        for thread in self.threads - {self._stopped}:
            _ptrace(_INTERRUPT, thread, 0, 0)
        thread = self._stopped
        try:
            while True:
                _ptrace(_DETACH, thread, 0, 0)
                thread, _ = os.waitpid(-1, _ALL_THREADS)
        except ChildProcessError:
            pass


def _ask(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    if _ptrace(request, thread, address, data) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
