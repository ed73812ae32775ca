"""A rank's thin parent, as its agent sees it. parent.py is the other side."""

import contextlib
import errno
import itertools
import marshal
import os
import resource
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rankguard._wire import peer
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import children, guard, parent, procfs, programs
from rankguard_launcher.system.children import CLOSED, Children, OnExit
from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Main, Runtime
from rankguard_launcher.system.signals import Signals

_HIGH_FD = 873  # out of the way of a script's own redirections, such as flock's 200
_ORPHAN_POLL, _TRAP_WAIT = 0.01, 1.0


class Parent(Runtime):
    """All that a rank's supervisor has of its task: variables, streams, signals and children."""

    def __init__(self, main: Main, sock: socket.socket, on_hello: Callable[["Parent"], object]):
        self.pid = peer.credentials(sock)[0]
        self.link = Stream(main.loop, sock)
        self.link.on_data = self._split
        self.inherited: dict[int, int] = {}  # more descriptors for every child, by their numbers
        self.keeps_terminal = self.has_greeted = False
        self.children: RankChildren
        self._main, self._on_hello = main, on_hello
        self._buffer, self._names = b"", itertools.count()

    @property
    def is_stopped(self) -> bool:
        process = procfs.find(self.pid)
        return bool(process and process.state == "T")

    @property
    def input_name(self) -> str:
        """Of the rank's standard input, as /proc has it."""
        return os.readlink(f"/proc/self/fd/{self.streams[0]}")

    def or_main(self) -> Runtime:
        """Whichever can still start processes."""
        return self._main if self.link.closed else self

    def high_fd(self, index: int = 0) -> int:
        """A number that is free in a child."""
        numbers = range(min(_HIGH_FD, self._file_limit - 11), 2, -1)
        return [n for n in numbers if n not in self._taken and n not in self.inherited][index]

    def inherit(self, fds: Iterable[int]) -> None:
        """Give these of ours to every child. A launcher closes none above the limit."""
        self.inherited = {fd: fd for fd in fds if fd < self._file_limit}

    def tell(self, *message: object, fds: Iterable[int] = ()) -> None:
        self.link.write(parent.frame(message), list(map(os.dup, fds)))

    def keep(self, purpose: str, *fds: int) -> Callable[[], None]:
        """Have these outlive the agent, for drivers/takeover.py. Returns the way to let go."""
        name = f"{purpose} {next(self._names)}"
        self.tell("keep", name, fds=fds)
        return lambda: self.tell("keep", name)

    def keep_joined(self, one: Stream, other: Stream) -> None:
        """If the agent dies, bytes still pass between the two."""
        one.on_release = other.on_release = self.keep(
            "join", one.socket.fileno(), other.socket.fileno()
        )

    def exit(self, code: int) -> None:
        self.link.on_close = lambda: None
        self.tell("exit", code)
        self._process.send(signal.SIGCONT)

    def _split(self, data: bytes) -> None:
        if not (self.has_greeted or len(self.link.fds) >= 4):  # it is no thin parent
            self.link.close()
            return
        self._buffer += data
        while len(self._buffer) >= (end := 4 + int.from_bytes(self._buffer[:4], "big")):
            message, self._buffer = marshal.loads(self._buffer[4:end]), self._buffer[end:]
            match message:
                case "hello", environ, ignored, details:
                    self._greet(environ, ignored, details)
                case "signal", signum, sender if signum in guard.WATCHED:
                    self.signals.came_to_guard(signum, guard.is_slurm(sender))
                case _:
                    self.children.hear(message)

    def _greet(self, environ: dict[bytes, bytes], ignored: set[int], details: Any) -> None:
        if not (process := procfs.find(self.pid)):
            self.link.close()
            return
        self._process, self.details, self.has_greeted = process, details, True
        self._file_limit, self._taken = _HIGH_FD, set[int]()
        with contextlib.suppress(OSError):
            self._file_limit = resource.prlimit(self.pid, resource.RLIMIT_NOFILE)[0]
            self._taken = set(map(int, os.listdir(f"/proc/{self.pid}/fd")))
        self.environ = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
        fds, self.link.fds = self.link.fds, []
        self.streams, self.pmi = fds[:3], fds[4] if fds[4:] else None
        procfs.ANCESTORS[self.pid] = reads = socket.socket(fileno=fds[3])
        reads.setblocking(False)
        self.link.write(parent.GREETING)
        main = self._main
        signals = Signals(main.loop, self.hear, self.environ, ignored, main.handlers)
        super().__init__(main.loop, RankChildren(self), signals, self.streams[2], guard.Notes())
        self.notes.add(bystanders=sorted(self.children.bystanders))
        self.keep("notes", self.notes.file)
        self.link.on_close = self._lose
        self._on_hello(self)

    def _lose(self) -> None:
        self.hear(p.Lost("rankguard itself was killed", reachable=True))
        self.children.adopt_orphans()


class RankChildren(Children):
    def __init__(self, of: Parent) -> None:
        super().__init__(of.pid)
        self.bystanders = children.bystanders_of(of.pid)
        self.mark = ""  # a secret that is in the environment of this rank's processes alone
        self._parent, self._ancestors = of, set(procfs.ancestors(of.pid))
        self._spawns: deque[Callable[[int, int], object]] = deque()
        self._traps: dict[int, tuple[int, bytes] | None] = {}
        self._known: list[Process] = []

    async def spawn(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_exit: OnExit,
        fds: Mapping[int, int],
        blocked: Iterable[int] = (),
        cpus: Iterable[int] = (),
        is_aside: bool = False,
    ) -> int:
        def answered(*answer: int) -> None:
            answers.extend(answer)
            of.loop.resume(wait)  # at once, since its exit may be the next message

        of, answers = self._parent, list[int]()
        fds = of.inherited | dict(enumerate(of.streams)) | dict(fds)
        given = {n: fd for n, fd in fds.items() if fd != CLOSED}
        path = programs.find_for_exec(argv[0], os.get_exec_path(environ))
        if of.link.closed:
            raise OSError(errno.ESRCH, os.strerror(errno.ESRCH))
        command = path, list(argv), {name: value for name, value in environ.items() if name}
        signals = list(map(int, blocked)), of.signals.ignored
        closed = list(fds.keys() - given.keys())
        order = list(given), closed, *command, *signals, list(cpus), of.keeps_terminal
        of.tell("spawn", *order, fds=given.values())
        wait = of.loop.until(lambda: answers)
        self._spawns.append(answered)
        await wait
        pid, error = answers
        if error:
            raise OSError(error, os.strerror(error))
        self.await_exit(pid, on_exit)
        self.aside |= {pid} if is_aside else set()
        self._set_tripwire(pid)
        self.roots()
        return pid

    async def trap(self, thread: int) -> tuple[int, bytes] | None:
        """Stop a thread for a moment, for its instruction and the top of its stack, if we may."""
        self._parent.tell("trap", thread)
        self._traps.pop(thread, None)
        await self._parent.loop.until(lambda: thread in self._traps, _TRAP_WAIT)
        return self._traps.get(thread, (0, b""))

    def reap(self) -> None:
        self._parent.link.drain()
        self._note_exits((), has_children=True)

    def hear(self, message: Sequence[Any]) -> None:
        match message:
            case "spawned", pid, error:
                self._spawns.popleft()(pid, error)
            case "trapped", thread, instruction, stack:
                self._traps[thread] = (int(instruction, 16), stack) if instruction else None
            case "reaped", statuses, has_children:
                self._note_exits(statuses, has_children)

    def roots(self) -> list[Process]:
        """They are remembered, since the death of the parent would scatter them."""
        if not self._parent.link.closed and (roots := super().roots()):
            self._known = roots
            return roots
        if self._parent.link.closed:
            alive = filter(None, (one.refreshed() for one in self._known if one.is_alive()))
            found = procfs.with_descendants([*alive, *self._marked_orphans()])
            self._known = list({one.pid: one for one in found if one.is_alive()}.values())
            pids = {one.pid for one in self._known}
            return [one for one in self._known if one.parent not in pids]
        return []

    def adopt_orphans(self) -> None:
        """The parent has died, so nobody tells us of exits any more."""
        while self._spawns:
            self._spawns.popleft()(0, errno.ESRCH)
        pids = {root.pid for root in self.roots()}
        self._note_exits([(pid, signal.SIGKILL) for pid in self._waiting.keys() - pids], bool(pids))
        if pids:
            self._parent.loop.later(_ORPHAN_POLL, self.adopt_orphans)

    def _marked_orphans(self) -> list[Process]:
        """Daemons that the parent had adopted since our last look, and that have fallen past it."""
        fallen = (one for one in procfs.everyone() if one.parent in self._ancestors)
        return [one for one in fallen if self.mark and self.mark in procfs.read(one.pid, "environ")]

    def _set_tripwire(self, group: int) -> None:
        def remove() -> None:
            let_go()
            for end in ends:
                os.close(end)

        with contextlib.suppress(ProcessLookupError):  # it has come and gone
            ends = children.tripwire(group)
            let_go, self._tripwires[group] = self._parent.keep("open", *ends), remove
