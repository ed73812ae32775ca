"""Supervisors for `-n`: forks of the rankguard in front, which share most of its memory.

MPI ranks still need an mpiexec to find each other. It runs a stand-in for each, which hands its
variables and its PMI connection to the process that forks the supervisors, and then only waits.
"""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

from rankguard._wire import net, peer
from rankguard_launcher.model import codes, text
from rankguard_launcher.sites import tickets
from rankguard_launcher.sites.launch import NO_COMPLAINT, Launch
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import forks, procfs

# Signals are for supervisors. A shell waits in a tenth of Python's memory, where there is one.
# It gets no variable that a shell heeds: TMOUT, OPTIND and the like would have it exit or speak.
_STAND_IN = """
import _signal, _socket, posix, sys
for signum in _signal.valid_signals() - {9, 17, 19}: _signal.signal(signum, _signal.SIG_IGN)
line, pmi = _socket.socket(_socket.AF_UNIX), posix.environ.get(b"PMI_FD")
line.connect("\\0" + sys.argv[1])
fds = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, int(pmi).to_bytes(4, sys.byteorder))] if pmi else []
line.sendmsg([b"."], fds), line.sendall(open("/proc/self/environ", "rb").read()), line.shutdown(1)
posix.dup2(line.fileno(), 0)
heeded = b"BASH_", b"LC_", b"LD_"
env = {n: v for n, v in posix.environ.items() if b"_" in n and not n.startswith(heeded)}
wait = ["sh", "-c", "read code; exit ${code:-1}"]
if posix.access("/bin/sh", 1): posix.execve("/bin/sh", wait, env)
posix._exit(int(posix.read(0, 9) or 1))
"""


def starters(
    launch: Launch, environ: dict[str, str], timeout: float, may_do_without: bool
) -> list[Callable[[], NoReturn]]:
    """What to run, each in a fork. A job that `may_do_without` MPI outlives a broken mpiexec."""
    size = launch.size or 1
    if launch.argv:
        return [partial(_Starter(environ, timeout, size, may_do_without).run, launch.argv)]
    load_supervisor()
    return [partial(supervise, environ, timeout, Place(rank, size)) for rank in range(size)]


def load_supervisor() -> Callable[..., NoReturn]:
    """To be called before the forks, so that they share it."""
    from rankguard_launcher.drivers.rank import joining

    return joining.supervise


def supervise(
    environ: Mapping[str, str], timeout: float, place: Place | None = None, own: object = None
) -> NoReturn:
    forks.retitle("supervisor")
    for name in os.environ.keys() - environ.keys():
        del os.environ[name]
    os.environ.update({n: v for n, v in environ.items() if os.environ.get(n) != v})
    load_supervisor()(timeout, place, own=own)


class _Starter:
    def __init__(
        self, environ: dict[str, str], timeout: float, size: int, may_do_without: bool
    ) -> None:
        self._size, self._may_do_without = size, may_do_without
        self._environ, self._timeout, self._to_come = environ, timeout, size
        self._stand_ins: dict[int, socket.socket] = {}  # by the pid of the supervisor's guard

    def run(self, argv: list[str]) -> NoReturn:
        """Exits as mpiexec does."""
        forks.retitle("starter")
        listener, name = net.listen_locally()
        exits, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        argv = [*argv, sys.executable, "-IS", "-c", _STAND_IN, name]
        try:
            mpiexec = os.posix_spawn(
                argv[0], argv, self._environ, setsigmask=(), setsigdef=forks.RESET
            )
        except OSError as error:
            self._give_up(f"{argv[0]} cannot be run ({error.strerror})", codes.CANNOT_RUN)
        load_supervisor()  # while mpiexec starts
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        poller.register(exits, select.POLLIN)
        while True:
            poller.poll()
            with contextlib.suppress(BlockingIOError):
                os.read(exits, 4096)
            if self._to_come:
                with contextlib.suppress(BlockingIOError):
                    self._relieve(listener.accept()[0])
                if not self._to_come:
                    poller.unregister(listener)
                    listener.close()
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(exited[1])
                if exited[0] == mpiexec:
                    code = code if code >= 0 else 128 - code
                    if self._to_come == self._size:
                        self._give_up(f"{argv[0]} exited with {code}", code)
                    os._exit(code)
                _pass_on(self._stand_ins.pop(exited[0]), code)

    def _give_up(self, why: str, code: int) -> NoReturn:
        """On an mpiexec that has started no rank."""
        if not self._may_do_without:
            os.write(2, text.prefixed(why))
            os._exit(code)
        os.write(2, text.prefixed(f"{why}, so the ranks start without it, and cannot use MPI"))
        environ = {n: v for n, v in self._environ.items() if n not in NO_COMPLAINT}
        for rank in range(self._size):
            forks.start(partial(supervise, environ, self._timeout, Place(rank, self._size)))
        os._exit(max(os.waitstatus_to_exitcode(os.wait()[1]) & 0xFF for _ in range(self._size)))

    def _relieve(self, line: socket.socket) -> None:
        if not peer.is_us(line):
            line.close()
            return
        line.setblocking(True)
        _, fds, _, _ = socket.recv_fds(line, 1, 1)
        with line.makefile("rb") as stream:
            entries = os.fsdecode(stream.read()).split("\0")
        environ = dict(entry.partition("=")[::2] for entry in entries if entry)
        if environ.get(tickets.VARIABLE) != self._environ[tickets.VARIABLE]:
            line.close()
            return
        self._to_come -= 1
        stand_in = peer.credentials(line)[0]
        for name in NO_COMPLAINT:
            environ.pop(name, None)
        if fds:
            environ["PMI_FD"] = str(fds[0])

        def main() -> NoReturn:
            os.setpgid(0, 0)
            _take_after(stand_in)
            supervise(environ, self._timeout)

        try:
            self._stand_ins[forks.start(main, fds)] = line
        except OSError as error:
            os.write(2, text.prefixed(f"cannot start a process: {error.strerror}. See ulimit -u."))
            _pass_on(line, -signal.SIGKILL)
        for fd in fds:
            os.close(fd)


def _take_after(stand_in: int) -> None:
    """A variable or a file of settings may have had mpiexec bind its ranks, or set their limits."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(stand_in))
    for limit in (value for name, value in vars(resource).items() if name.startswith("RLIMIT_")):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(limit, resource.prlimit(stand_in, limit))


def _pass_on(line: socket.socket, code: int) -> None:
    """The stand-in ends as its supervisor did, which tells mpiexec whether to wait for the rest."""
    with line, contextlib.suppress(OSError):
        if code >= 0:
            line.sendall(b"%d\n" % code)
        elif not _has_left(line) and (stand_in := procfs.find(peer.credentials(line)[0])):
            stand_in.send(signal.SIGKILL)


def _has_left(line: socket.socket) -> bool:
    poller = select.poll()
    poller.register(line, select.POLLHUP)
    return bool(poller.poll(0))
