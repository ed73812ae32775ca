"""The thin parent: the one process of ours in each task that a launcher starts.

It spawns and reaps the rank's processes, so that they inherit the task's cgroup, binding and
limits. It decides nothing. The agent of its host does, and parent_link.py is the agent's side.

There is one for each rank, so it runs with no `site` and imports only built-in modules. If the
agent dies, the parent execs a full interpreter, which keeps its children: see drivers/takeover.py.
"""

from __future__ import annotations

import _ctypes
import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import posix
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, NoReturn

GREETING = b"."
MOST_DESCRIPTORS = 250  # in one message; the kernel takes 253
_CANNOT_START = 125
_FULL_PYTHON = "import sys; sys.path[:] = filter(None, sys.path); import rankguard_launcher.entry"
_PR_SET_CHILD_SUBREAPER, _TIOCNOTTY, _SI_KERNEL = 36, 0x5422, 0x80
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_STACK_READ = 1024
_ALL = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}
_NOT_PASSED_ON = (
    "ILL",
    "TRAP",
    "ABRT",
    "BUS",
    "FPE",
    "SEGV",
    "SYS",
    "TTIN",
    "TTOU",
    "PIPE",
    "XFSZ",
)
_WATCHED = _ALL - {getattr(_signal, "SIG" + name) for name in _NOT_PASSED_ON}


class _Function(_ctypes.CFuncPtr):  # ctypes itself would take as long to load as all the rest
    _flags_ = _ctypes.FUNCFLAG_CDECL


def _libc(name: str, *arguments: object) -> int:
    everything = _ctypes.dlopen(None)  # type: ignore[arg-type]
    return int(_Function(_ctypes.dlsym(everything, name))(*arguments))


def ignored_signals() -> set[int]:
    """What was ignored when we started. Python itself ignores PIPE and XFSZ, and we need CHLD."""
    ignored = {int(n) for n in _ALL if _signal.getsignal(n) == _signal.SIG_IGN}
    return ignored - {_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGCHLD}


def frame(message: Any) -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(4, "big") + data


def read_proc(name: str) -> bytes:
    try:
        with open(f"/proc/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


# Joining the agent


def launch_of(ticket: bytes) -> bytes:
    """What tells its launch from all others, without its secret."""
    return ticket.partition(b'"key"')[0]


def agent_address(launch: bytes) -> bytes:
    """Tasks of one launch share an agent if they see the same files and the same processes."""
    for path in ("/proc/self/ns/mnt", "/proc/self/ns/pid", "/proc/self/ns/user", "/proc/self/cwd"):
        try:
            launch += b" %d" % posix.stat(path).st_ino
        except OSError:
            launch += b" -"
    return b"\0rankguard-agent-%x" % (int.from_bytes(launch, "big") % (2**127 - 1))


def join(
    address: bytes, start_agent: Callable[[int], int], environ: dict[bytes, bytes], details: object
) -> list[int]:
    """Hand our streams to the host's agent. The first task to come starts it, with the listener.

    Returns the arguments of `serve`. Raises OSError.
    """
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # if ignored, exit codes would be thrown away
    _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    hello = frame(("hello", environ, ignored_signals(), details))
    while True:
        listener, link = _socket.socket(_socket.AF_UNIX), _socket.socket(_socket.AF_UNIX)
        try:
            listener.bind(address)
            listener.listen(_socket.SOMAXCONN)
        except OSError:  # another task was first
            listener.close()
        is_connected = not link.connect_ex(address)
        agent = start_agent(listener.fileno()) if listener.fileno() >= 0 else 0
        listener.close()
        reads, far_reads = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        owner = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8]
        if is_connected and int.from_bytes(owner, sys.byteorder) != posix.geteuid():
            address = address[:60] + posix.urandom(8)  # another user has taken the name
        elif is_connected:
            _send(link, hello, [0, 1, 2, far_reads.fileno(), *_pmi_descriptor(environ)])
            if _receive(link, 1)[0] == GREETING:  # or that agent is full, or was just leaving
                far_reads.close()
                return [link.detach(), reads.detach(), agent]
        if agent:
            raise OSError(0, "rankguard's own process for this host did not start")
        for sock in (link, reads, far_reads):
            sock.close()
        select.select((), (), (), 0.001)


def _pmi_descriptor(environ: dict[bytes, bytes]) -> list[int]:
    try:
        return [_socket.socket(fileno=int(environ[b"PMI_FD"])).detach()]
    except (KeyError, ValueError, OSError):
        return []


def _own_environ() -> dict[bytes, bytes]:
    """As the launcher gave it. Python may have added LC_CTYPE since."""
    entries = (entry.partition(b"=") for entry in read_proc("self/environ").split(b"\0"))
    return {name: value for name, _, value in entries if name}


def _full_python(function: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", f"{_FULL_PYTHON} as entry; entry.{function}()", *arguments]


def main() -> NoReturn:
    """What a launcher runs. The argument is the number of ranks, if its command line has one."""

    def start_agent(listener: int) -> int:
        posix.set_inheritable(listener, True)
        return posix.posix_spawn(sys.executable, _full_python("agent", str(listener)), environ)

    was_blocked = _signal.pthread_sigmask(_signal.SIG_BLOCK, _WATCHED) >= _WATCHED
    environ = _own_environ()
    # A preloaded library's thread would take our signals. After an exec it has them blocked too.
    if not was_blocked and b"\nThreads:\t1\n" not in read_proc("self/status"):
        posix.execve(sys.executable, sys.orig_argv, environ)
    ticket = max(value * name.endswith(b"_RANKGUARD_TICKET") for name, value in environ.items())
    address = agent_address(launch_of(ticket))
    try:
        arguments = join(address, start_agent, environ, {"size": int(sys.argv[1])})
    except OSError as error:
        posix.write(2, f"rankguard: cannot start a rank: {error.strerror}\n".encode())
        posix._exit(_CANNOT_START)
    _Parent(*arguments).serve()


def resume() -> NoReturn:
    """For a full interpreter that has called `join`, and has then exec'd this thin one."""
    with open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(b"rankguard")
    _Parent(*map(int, sys.argv[1:4])).serve()


def _send(sock: _socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    try:
        sent = sock.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
        if data[sent:]:
            sock.sendall(data[sent:])
    except OSError:  # the agent has died, which the next read shows
        pass


def _receive(sock: _socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Nothing, if the agent has died."""
    room, flags = _socket.CMSG_SPACE(4 * MOST_DESCRIPTORS), _socket.MSG_CMSG_CLOEXEC
    try:
        data, rights, _, _ = sock.recvmsg(size, room, flags | _socket.MSG_WAITALL)
    except OSError:
        return b"", []
    return data, [fd for _, _, packed in rights for fd in memoryview(packed).cast("i")]


# Serving the agent


class _Parent:
    def __init__(self, link: int, reads: int, agent: int) -> None:
        """`agent` is the pid of the agent if we have started it, and otherwise 0."""
        self._link, self._reads = _socket.socket(fileno=link), _socket.socket(fileno=reads)
        self._agent, self._environ, self._ignored = agent, _own_environ(), ignored_signals()
        self._kept: dict[str, list[int]] = {}  # descriptors that must outlive the agent
        self._had_ctrl_c = False
        _signal.pthread_sigmask(_signal.SIG_SETMASK, _WATCHED)
        mask = sum(1 << n - 1 for n in _WATCHED).to_bytes(8, sys.byteorder).ljust(128, b"\0")
        self._signals = _libc("signalfd", -1, mask, posix.O_CLOEXEC)
        self._pmi = _pmi_descriptor(self._environ)
        for fd in (link, reads, *self._pmi):
            posix.set_inheritable(fd, False)
        null = posix.open("/dev/null", posix.O_RDONLY)
        posix.dup2(null, 0)  # whoever writes to it must not wait for us
        posix.close(null)

    def serve(self) -> NoReturn:
        readers = {self._signals: self._read_signals, self._link.fileno(): self._read_order}
        readers[self._reads.fileno()] = self._read_for_agent
        poller = select.poll()
        for fd in readers:
            poller.register(fd, select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                readers[fd]()

    def _tell(self, *message: object) -> None:
        _send(self._link, frame(message))

    def _read_signals(self) -> None:
        """Signals first, then exits: a child may have died of the very same signal."""
        words = memoryview(posix.read(self._signals, 128 * 64)).cast("i")
        received = [(words[at], words[at + 2], words[at + 3]) for at in range(0, len(words), 32)]
        for signum, code, sender in received:
            self._had_ctrl_c |= signum == _signal.SIGINT and code == _SI_KERNEL
            if signum != _signal.SIGCHLD:
                self._tell("signal", signum, sender)
            stops = signum == _signal.SIGTSTP and signum not in self._ignored
            if stops and _signal.SIGCONT not in _signal.sigpending():
                posix.kill(posix.getpid(), _signal.SIGSTOP)
        self._reap()

    def _reap(self) -> None:
        exits, has_children = [], True
        try:
            while (changed := posix.waitpid(-1, posix.WNOHANG))[0]:
                if posix.WIFSTOPPED(changed[1]):
                    self._report_trap(*changed)
                else:
                    exits.append(changed)
        except ChildProcessError:  # for a subreaper, proof that no descendant is left
            has_children = False
        if exits:
            self._tell("reaped", exits, has_children)

    def _read_order(self) -> None:
        header, fds = _receive(self._link, 4)
        size = int.from_bytes(header, "big")
        body = _receive(self._link, size)[0] if size else b""
        while body and len(body) < size and (more := _receive(self._link, size - len(body))[0]):
            body += more
        if not size or len(body) < size:
            self._take_over()
        name, *arguments = marshal.loads(body)
        getattr(self, f"_on_{name}")(fds, *arguments)

    def _on_keep(self, fds: list[int], name: str) -> None:
        """With no descriptors, it lets go of those that have this name."""
        for fd in self._kept.pop(name, ()):
            posix.close(fd)
        if fds:
            self._kept[name] = fds

    def _on_spawn(self, fds: list[int], targets: list[int], *command: Any) -> None:
        """The child reports its failure to exec on a pipe that a successful exec closes."""
        try:
            reading, writing = posix.pipe()
            fds = [*fds, writing]
            if not (pid := posix.fork()):
                _exec(fds, targets, *command)
        except OSError as error:
            self._tell("spawned", 0, error.errno)
            return
        finally:
            for fd in fds:
                posix.close(fd)
        errno = int(posix.read(reading, 9) or 0)
        posix.close(reading)
        self._tell("spawned", pid, errno)

    def _on_trap(self, _: list[int], thread: int) -> None:
        """Where Yama is on, only an ancestor may do this. spin.py says what it is for."""
        if _libc("ptrace", _PTRACE_SEIZE, thread, None, None):
            self._tell("trapped", thread, None, b"")
        else:
            _libc("ptrace", _PTRACE_INTERRUPT, thread, None, None)

    def _report_trap(self, thread: int, status: int) -> None:
        registers, stack = read_proc(f"{thread}/syscall").split()[-2:], b""
        try:
            with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
                stack = posix.pread(memory.fileno(), _STACK_READ, int(registers[0], 16))
        except (OSError, ValueError, LookupError, OverflowError):
            pass
        # If a signal came before our trap, the thread must still get it.
        _libc("ptrace", _PTRACE_DETACH, thread, None, 0 if status >> 16 else posix.WSTOPSIG(status))
        self._tell("trapped", thread, registers[-1] if stack else b"0", stack)

    def _read_for_agent(self) -> None:
        """See procfs.py. Yama checks `mem` when it is opened, and `syscall` when it is read."""
        name, fds = _receive(self._reads, 100)
        for reply in [_socket.socket(fileno=fd) for fd in fds]:
            try:
                with open(b"/proc/" + name, "rb", buffering=0) as file:
                    is_memory = name.endswith(b"/mem")
                    _send(reply, b"." if is_memory else file.read(), [file.fileno()])
            except OSError:
                pass
            reply.close()

    def _on_exit(self, _: list[int], code: int) -> NoReturn:
        try:
            while self._agent and not posix.waitpid(self._agent, posix.WNOHANG)[0]:
                posix.kill(self._agent, _signal.SIGCONT)
                _signal.sigtimedwait([_signal.SIGCHLD], 1)
        except ChildProcessError:  # it has been reaped already
            pass
        if self._had_ctrl_c and code == 128 + _signal.SIGINT:
            die_of_ctrl_c()
        posix._exit(code)

    def _take_over(self) -> NoReturn:
        for fd in [*self._pmi, *(fd for fds in self._kept.values() for fd in fds)]:
            posix.set_inheritable(fd, True)
        kept = [" ".join([name, *map(str, fds)]) for name, fds in self._kept.items()]
        posix.execve(sys.executable, _full_python("take_over", *kept), self._environ)


def die_of_ctrl_c() -> None:
    """A shell stops its script or loop only if the command has died of the signal."""
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
    _signal.raise_signal(_signal.SIGINT)


def _exec(
    fds: list[int],
    targets: list[int],
    closed: list[int],
    path: bytes,
    argv: list[bytes],
    environ: dict[bytes, bytes],
    blocked: list[int],
    ignored: list[int],
    cpus: list[int],
    keeps_terminal: bool,
) -> NoReturn:
    """In the child. The last of `fds` takes the error, and the others become the `targets`."""
    try:
        for at in range(len(fds)):
            while fds[at] in targets:
                fds[at] = posix.dup(fds[at])
        posix.setpgid(0, 0)
        if not keeps_terminal:
            _leave_terminal()
        if cpus:
            posix.sched_setaffinity(0, cpus)
        for at, target in enumerate(targets):
            posix.dup2(fds[at], target)
        for fd in closed:
            posix.close(fd)
        for signum in _ALL:
            _signal.signal(signum, _signal.SIG_IGN if signum in ignored else _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, blocked)
        posix.execve(path, argv, environ)
    except OSError as error:
        posix.write(fds[-1], b"%d" % (error.errno or 0))
    finally:
        posix._exit(127)


def _leave_terminal() -> None:
    """In a process group of its own, a program that read its terminal would be stopped."""
    try:
        terminal = posix.open("/dev/tty", posix.O_RDONLY | posix.O_NONBLOCK | posix.O_NOCTTY)
    except OSError:  # it has none
        return
    _libc("ioctl", terminal, _TIOCNOTTY, None)
    posix.close(terminal)
