"""With --warm: a process that imports libraries ahead of its attempt, before the program begins.

The program must find what it would in a cold start. So the modules are then taken out of
sys.modules, and each import's come back when the program makes that import, with what they printed
and the variables that they set. If they read a variable that now has another value, or are not the
files that the program would get, the process starts again, cold.
"""

import _socket
import _thread
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_ALL = "="  # in place of a variable's name: all of them have been listed, or C may have read any
_STANDARD = os.path.dirname(os.__file__) + "/"
_LINES = ("_RANKGUARD_", "PMI_FD", "PMIX_SERVER_URI")  # to the supervisor; new in each attempt
_HARMLESS = ("/dev/null", "/dev/urandom")


class _Unfit(BaseException):
    """No library catches it."""


class _Import:
    def __init__(self, name: str) -> None:
        self.name = name
        self.modules: dict[str, Any] = {}
        self.reads: set[str] = set()
        self.writes: dict[str, str | None] = {}
        self.before: dict[str, str | None] = {}  # what those replaced
        self.printed: list[bytes] = []  # on each of the two streams

    def conflict(self, changed: "set[str]") -> str:
        names = changed if _ALL in self.reads else changed & self.reads
        return min(names, default="")


class Standby:
    def __init__(self, fd: int) -> None:
        self._line = _socket.socket(fileno=fd)
        os.set_inheritable(fd, False)
        self._imports: list[_Import] = []
        self._must_pause, self._paused_at = False, 0.0
        self._problem = ""
        self._pipes = []
        for stream in (1, 2):
            reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            os.dup2(writing, stream)
            os.close(writing)
            self._pipes.append(reading)

    def hold(self) -> None:
        """Until it is the rank, with the rank's variables and descriptors."""
        while True:
            data, passed, _, _ = self._line.recvmsg(1 << 20, _socket.CMSG_SPACE(64))
            order, *details = marshal.loads(data)
            if order == "go":
                break
            if not self._problem:
                self._problem = self._load(*details)
            self._line.send(b"." + self._problem.encode(errors="replace")[:500])
        self._changes, targets = details
        for target, fd in zip(targets, memoryview(passed[0][2]).cast("i")):  # noqa: B905
            os.dup2(fd, target)
            os.close(fd)
        for fd in (self._line.detach(), *self._pipes):
            os.close(fd)
        for done in reversed(self._imports):
            _set(done.before)
        _set(self._changes)
        sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())  # type: ignore[union-attr]

    def hand_over(self) -> "_LoadedAhead":
        ahead = _LoadedAhead(self._imports)
        if self._problem:
            ahead.start_cold(f"{self._imports[-1].name} {self._problem}")
        changed = {name for name in self._changes if not name.startswith(_LINES)}
        for done in self._imports:
            if changed & done.reads:
                ahead.start_cold(f"{done.name} reads {min(changed & done.reads)} as it loads")
        return ahead

    def find_spec(self, name: str, *_: object) -> None:
        if name == "mpi4py.MPI":
            raise _Unfit("would join an MPI world")
        # With no way to lower its priority, it takes half of a processor at most.
        if self._must_pause and time.process_time() > self._paused_at + 0.01:
            self._line.settimeout(time.process_time() - self._paused_at)
            try:  # noqa: SIM105
                self._line.recv(1, _socket.MSG_PEEK)  # all that can come now is the word to go
            except OSError:
                pass
            self._line.settimeout(None)
            self._paused_at = time.process_time()

    def _load(self, name: str, changed: "list[str]", must_pause: bool) -> str:
        """Returns why it cannot be loaded ahead, if so."""
        done, self._must_pause = _Import(name), must_pause
        by_program = set(changed).difference(*(earlier.writes for earlier in self._imports))
        self._imports.append(done)
        modules, environ, files = set(sys.modules), dict(os.environ), _open_files()
        threads = _thread._count()
        try:
            self._import(done)
        except _Unfit as why:
            return str(why)
        except BaseException as error:
            return f"raised {type(error).__name__} in a standby"
        finally:
            now = dict(os.environ)
            done.writes = {n: now.get(n) for n in {*now, *environ} if now.get(n) != environ.get(n)}
            done.before = {name: environ.get(name) for name in done.writes}
            done.printed = self._printed()
        new = (each for each in sys.modules if each not in modules)
        done.modules = {n: sys.modules[n] for n in new if not n.startswith("_rankguard_")}
        if any(map(_is_native_library, done.modules.values())):
            done.reads.add(_ALL)
        if done.conflict(by_program):
            return f"may read {done.conflict(by_program)}, which the program sets before it"
        if _thread._count() > threads:
            return "starts a thread"
        if _open_files() - files:
            return f"opens {min(_open_files() - files)}"
        if "_rankguard_torch" in sys.modules:
            sys.modules["_rankguard_torch"].prepare()
        return ""

    def _import(self, done: _Import) -> None:
        kind: Any = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__

        def noting(name: str, value: "Any") -> "Any":
            done.reads.add(os.fsdecode(name))
            return value

        kind.__getitem__ = lambda own, name: get(own, noting(name, name))
        kind.__iter__ = lambda own: iterate(noting(_ALL, own))
        sys.meta_path.insert(0, self)
        try:
            __import__(done.name)
        finally:
            kind.__getitem__, kind.__iter__ = get, iterate
            sys.meta_path.remove(self)

    def _printed(self) -> "list[bytes]":
        printed = []
        for stream, pipe in zip((sys.stdout, sys.stderr), self._pipes):  # noqa: B905
            stream.flush()
            try:
                printed.append(os.read(pipe, 1 << 20))
            except BlockingIOError:
                printed.append(b"")
        return printed


class _LoadedAhead:
    """It is the loader of the modules that it holds."""

    def __init__(self, imports: "list[_Import]") -> None:
        self._imports, self._pid = imports, os.getpid()
        self._environ, self._folder = dict(os.environ), os.getcwd()
        self._expected = dict(os.environ)
        self._held = {name: done for done in imports for name in done.modules}
        for name in self._held:
            sys.modules.pop(name, None)

    def has(self, name: str) -> bool:
        return name in self._held

    def adapt(self, name: str, found: "Any") -> "Any":
        module = self._held[name].modules[name]
        own = getattr(module, "__spec__", None)
        if found and own and found.origin != own.origin and own.name == name:
            self.start_cold(f"{name} is now {found.origin}")
        spec = found or sys.modules["_frozen_importlib"].ModuleSpec(name, self)
        spec.loader = self
        return spec

    def create_module(self, spec: "Any") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        """With all earlier imports, which it may use; and with any later one within its package."""
        last = self._imports.index(self._held[module.__name__])
        packages: set[str] = set()
        for at, done in enumerate(self._imports):
            last = max(last, at) if done.name.partition(".")[0] in packages else last
            packages.update(done.modules if at <= last else ())
        due, self._imports = self._imports[: last + 1], self._imports[last + 1 :]
        now = dict(os.environ)
        changed = {n for n in {*now, *self._expected} if now.get(n) != self._expected.get(n)}
        for done in due:
            if done.conflict(changed):
                self.start_cold(f"the program has set {done.conflict(changed)} before {done.name}")
        for done in due:
            self._give(done)

    def start_cold(self, why: str) -> "NoReturn":
        if os.getpid() != self._pid:
            raise ImportError(f"rankguard --warm: {why}, in a forked process")
        sys.modules["_rankguard_watch"].report(["cold", why], hold=True)
        os.chdir(self._folder)
        del self._environ["_RANKGUARD_WARM"]
        os.execve(sys.executable, sys.orig_argv, self._environ)

    def _give(self, done: _Import) -> None:
        sys.modules.update(done.modules)
        for name in done.modules:
            del self._held[name]
        _set(done.writes)
        _set(done.writes, self._expected)
        for stream, data in zip((sys.stdout, sys.stderr), done.printed):  # noqa: B905
            if data:
                stream.write(data.decode(errors="replace"))


def _set(values: "dict[str, str | None]", environ: "Any" = os.environ) -> None:
    for name, value in values.items():
        environ.pop(name, None) if value is None else environ.update({name: value})


def _is_native_library(module: "Any") -> bool:
    path = object.__getattribute__(module, "__dict__").get("__file__") if module is not None else ""
    is_standard = str(path).startswith(_STANDARD) and "-packages/" not in str(path)
    return str(path).endswith(".so") and not is_standard


def _open_files() -> "set[str]":
    """Those that could be a GPU, a port or a lock: all but plain files that are only read."""
    found = set()
    for fd in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{fd}"
        if os.path.exists(path) and (not os.path.isfile(path) or os.lstat(path).st_mode & 0o200):
            found.add(f"{os.readlink(path)} as descriptor {fd}")
    return {each for each in found if not each.startswith(_HARMLESS)}
