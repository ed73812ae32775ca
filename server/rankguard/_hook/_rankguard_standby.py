"""With --warm: the next attempt's process, which makes the script's first imports ahead of time.

A tracer sees each of its system calls first. The tracer kills it rather than let it change
anything, and notes what it reads. When the attempt begins, the tracer checks those notes. If
something has changed, the process starts again, cold, before any statement but imports has run.
The launcher's features/warm/ has the other side.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import marshal
import os
import sys
import time

import _rankguard_extras  # type: ignore[import-not-found]
import _rankguard_leading_imports  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_NO_DESCRIPTOR = 1 << 30  # the tracer reads what is written to it
_EXTRAS = -1
_PR_SET_PTRACER = 0x59616D61
_HARMLESS_TIMES = ("numpy.f2py.rules",)  # SciPy imports it. Its time is for a comment in C code
_TURN = 0.01  # seconds of loading between two looks for an order
_is_library, _namespace = _rankguard_leading_imports.is_library, _rankguard_extras.namespace


class Standby:
    def __init__(self, lines: "list[int]", on_rank: "Callable[[], object]") -> None:
        """`on_rank` is called once it has the rank's variables and descriptors."""
        self._line, self._tracer = (_socket.socket(fileno=fd) for fd in lines)
        for fd in lines:
            os.set_inheritable(fd, False)
        self._on_rank, self._start = on_rank, _Start()
        self._imports = _rankguard_leading_imports.LeadingImports(self)
        self._patches: list[tuple[Any, str, Any]] = []
        self._checked = set(sys.modules)
        self._began = time.time(), time.monotonic()
        self._step, self._looked_at, self._remark = 0, time.monotonic(), ""
        self._is_rank = False

    def begin(self) -> None:
        """Returns once the tracer is attached. Python then goes on to run the script."""
        _, tracer, self._stop_before, self._must_pause = marshal.loads(self._line.recv(4096))
        _allow_tracing_by(tracer)
        lines = [self._line.fileno(), self._tracer.fileno()]
        self._tracer.send(marshal.dumps((lines, _module_path()), 2))
        if not self._tracer.recv(1):
            os._exit(1)
        self._spare_the_standard_library()
        self._imports.start()

    # What LeadingImports tells us

    def may_import(self, name: str) -> bool:
        if self._step + 1 == self._stop_before:
            return False
        self._step += 1
        _tell("step", self._step, name or "a relative import", _module_path())
        return True

    def after_import(self) -> None:
        if _thread._count():
            _tell("unfit", "starts a thread")
        for name in sys.modules.keys() - self._checked:
            self._checked.add(name)
            if name in _HARMLESS_TIMES:
                continue
            if key := _time_kept_by(sys.modules.get(name), *self._began):
                _tell("unfit", f"keeps the time of day in {name}.{key}")

    def before_module(self) -> None:
        worked = time.monotonic() - self._looked_at
        if worked < _TURN or self._is_rank:
            return
        # With no way to lower its priority, it takes half of a processor at most.
        self._line.settimeout(min(worked, 1) if self._must_pause else 0)
        try:
            has_order = bool(self._line.recv(1, _socket.MSG_PEEK))
        except OSError:
            has_order = False
        self._line.settimeout(None)
        self._looked_at = time.monotonic()
        if has_order:
            self._imports.stop_watching()
            self.hold()

    def hold(self) -> None:
        """Until it is the rank."""
        try:
            self._obey()
        except BaseException:  # the program must not go on as a standby
            os._exit(1)

    # Waiting

    def _obey(self) -> None:
        is_new = True
        while not self._is_rank:
            if is_new:
                self._start_store()
                self._line.send(b"." + self._remark.encode())
            data, passed, _, _ = self._line.recvmsg(1 << 20, _socket.CMSG_SPACE(64))
            order, *details = marshal.loads(data)
            is_new = order == "extras"
            if order == "extras":
                self._load_extras(details)
            elif order == "go":
                self._become_rank(list(memoryview(passed[0][2]).cast("i")), *details)

    def _start_store(self) -> None:
        if "_rankguard_torch" in sys.modules:
            _tell("trusted", True)
            sys.modules["_rankguard_torch"].prepare()
            _tell("trusted", False)

    def _load_extras(self, facts: "list[str]") -> None:
        if "torch" not in sys.modules:
            self._remark = "the program imports torch after a statement that is no import"
        elif _rankguard_extras.MODULE not in sys.modules and not _is_inside_library():
            _tell("step", _EXTRAS, _rankguard_extras.MODULE, _module_path())
            try:
                why = _rankguard_extras.load(*facts)
            except Exception as error:
                why = f"raised {type(error).__name__} in a standby"
            if why and self._is_rank:
                self._start_cold(f"{_rankguard_extras.MODULE} {why}", _EXTRAS)
            elif why:
                _tell("unfit", why)

    # Becoming the rank

    def _become_rank(
        self, fds: "list[int]", argv: "list[str]", changes: "dict[str, Any]", targets: "list[int]"
    ) -> None:
        self._is_rank, self._command = True, (argv, changes, targets)
        _tell("check", [os.fsencode(name) for name in self._imports.sought])
        why, step, printed = marshal.loads(self._tracer.recv(1 << 20))
        self._tracer.close()
        self._line.close()
        if _thread._count():
            why = why or "a library has started a thread"
        if _open_descriptors() & {*targets} - {0, 1, 2, *fds}:
            why = why or "a library holds a descriptor that the rank needs"
        _move(fds, targets)
        _update(os.environ, changes)
        self._on_rank()
        if why:
            self._start_cold(why, step)
        if self._imports in sys.meta_path:
            sys.meta_path.remove(self._imports)
        for owner, name, original in self._patches:
            setattr(owner, name, original)
        if logging := sys.modules.get("logging"):  # from which it counts relativeCreated
            is_exact = isinstance(getattr(logging, "_startTime", 0.0), int)
            vars(logging)["_startTime"] = time.time_ns() if is_exact else time.time()
        for fd, data in printed:
            while data:
                data = data[os.write(fd, data) :]

    def _start_cold(self, why: str, step: int) -> "NoReturn":
        try:  # noqa: SIM105
            sys.modules["_rankguard_watch"].report(["cold", why, step], hold=True)
        except OSError:
            pass
        self._start.repeat(*self._command)

    # The standard library's own reads and writes

    def _spare_the_standard_library(self) -> None:
        """Or no import would be fit: it writes caches, tries out /tmp, and lists sys.path."""
        after, system = sys.modules["_rankguard_imports"].after, "_frozen_importlib_external"
        self._patch(sys.modules[system].SourceFileLoader, "set_data", lambda _: _do_nothing)
        self._patch(sys.modules[system].FileFinder, "_fill_cache", self._listing_modules)
        for name in ("importlib.metadata", "importlib_metadata"):
            after(name, lambda it: self._patch(it.FastPath, "children", self._listing_modules))
        after("tempfile", lambda it: self._patch(it, "_get_default_tempdir", _without_writing))
        after("ctypes.util", lambda it: self._patch(it, "_findSoname_ldconfig", _asking_ldconfig))

    def _patch(self, owner: "Any", name: str, wrap: "Callable[[Any], Any]") -> None:
        if not self._is_rank and hasattr(owner, name):
            self._patches.append((owner, name, getattr(owner, name)))
            setattr(owner, name, wrap(getattr(owner, name)))

    def _listing_modules(self, method: "Any") -> "Any":
        def listing(finder: object) -> object:
            _tell("lists modules", True)
            try:
                return method(finder)
            finally:
                _tell("lists modules", False)

        return listing


class _Start:
    """What this process began with, and would keep through an exec."""

    def __init__(self) -> None:
        with open("/proc/self/environ", "rb") as file:
            entries = map(os.fsdecode, file.read().split(b"\0"))
        self._environ = dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])
        self._descriptors, self._cpus = _open_descriptors(), os.sched_getaffinity(0)
        self._ignored, self._mask = _ignored_signals(), _signal.pthread_sigmask(0, ())
        self._umask = os.umask(0)
        os.umask(self._umask)

    def repeat(
        self, argv: "list[str]", changes: "dict[str, Any]", targets: "list[int]"
    ) -> "NoReturn":
        for fd in _open_descriptors() - self._descriptors - {*targets}:
            os.set_inheritable(fd, False)
        for signum in _ignored_signals() - self._ignored:
            _signal.signal(signum, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, self._mask)
        os.sched_setaffinity(0, self._cpus)
        os.umask(self._umask)
        _update(self._environ, changes)
        os.execvpe(argv[0], argv, self._environ)


def _tell(*words: "Any") -> None:
    try:  # noqa: SIM105
        os.write(_NO_DESCRIPTOR, marshal.dumps(words, 2))
    except OSError:
        pass


def _allow_tracing_by(pid: int) -> None:
    """Where Yama lets only an ancestor trace a process."""
    was_loaded = "_ctypes" in sys.modules
    try:
        native = __import__("_ctypes")
        native.call_function(native.dlsym(native.dlopen(None), "prctl"), (_PR_SET_PTRACER, pid))
    except (ImportError, AttributeError, OSError):  # the tracer says so if it cannot attach
        pass
    if not was_loaded:
        sys.modules.pop("_ctypes", None)


def _module_path() -> "list[bytes]":
    return [os.fsencode(entry) for entry in sys.path if isinstance(entry, str)]


def _time_kept_by(module: object, wall: float, steady: float) -> str:
    """The name of a global that holds a reading of a clock. Those need no system call."""
    names = _namespace(module)
    if "-packages/" not in str(names.get("__file__")):
        return ""
    wall_now, steady_now = time.time(), time.monotonic()
    for name, value in list(names.items()):
        kind = type(value)
        if kind.__name__ == "datetime" and value.year == time.localtime().tm_year:
            value, kind = value.timestamp(), float
        if kind is int and value.bit_length() in range(40, 64):
            value, kind = value / 1e9, float
        if kind in (int, float) and int(wall) <= value <= wall_now:
            return str(name)
        if kind is float and steady <= value <= steady_now and value != round(value, 3):
            return str(name)
    return ""


def _is_inside_library() -> bool:
    """Whether a library is half loaded, because it has imported a module of the user's."""
    frame: Any = sys._getframe()
    while frame:
        is_module = frame.f_code.co_name == "<module>" and frame.f_globals["__name__"] != "__main__"
        if is_module and _is_library(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _without_writing(find_folder: "Any") -> "Any":
    def find_by_asking(*arguments: object) -> object:
        for folder in () if arguments else sys.modules["tempfile"]._candidate_tempdir_list():
            if os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK):
                return os.path.abspath(folder)
        return find_folder(*arguments)

    return find_by_asking


def _asking_ldconfig(find: "Any") -> "Any":
    """find_library runs `ldconfig -p`, which only reads. PyTorch's CUDA builds call it."""

    def find_as_ourselves(name: str) -> object:
        os.path.exists("/etc/ld.so.cache")  # so that the tracer notes what the answer depends on
        _tell("trusted", True)
        try:
            return find(name)
        finally:
            _tell("trusted", False)

    return find_as_ourselves


def _open_descriptors() -> "set[int]":
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


def _ignored_signals() -> "set[int]":
    with open("/proc/self/status", "rb") as file:
        mask = int(file.read().partition(b"SigIgn:")[2].split()[0], 16)
    return {signum for signum in range(1, 65) if mask >> signum - 1 & 1}


def _move(fds: "list[int]", targets: "list[int]") -> None:
    for at in range(len(fds)):
        while fds[at] in targets:
            fds[at] = os.dup(fds[at])
    for fd, target in zip(fds, targets):  # noqa: B905
        os.dup2(fd, target)
        os.close(fd)


def _update(environ: "Any", changes: "dict[str, str | None]") -> None:
    for name, value in changes.items():
        environ.pop(name, None) if value is None else environ.update({name: value})
