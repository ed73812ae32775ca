"""What a job's Python processes tell their supervisor. It is evidence, and alone ends nothing.

For these the process keeps no descriptor or thread of ours: each report is a short call.
"""

import _socket
import _thread
import os
import sys

import _rankguard_exits  # type: ignore[import-not-found]
import _rankguard_imports  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_HOLD = 2.0
# A library, and a neighbour whose install() runs once the program has imported it.
_ADAPTERS = (
    ("torch.distributed", "_rankguard_torch"),
    ("torch.distributed", "_rankguard_messages"),
    ("torch.distributed", "_rankguard_collectives"),
    ("tensorrt_llm.llmapi.mpi_session", "_rankguard_trtllm"),
    ("lightning_utilities", "_rankguard_lightning"),  # which each of Lightning's packages imports
    ("submitit.helpers", "_rankguard_submitit"),
    ("mlflow", "_rankguard_mlflow"),
    ("wandb", "_rankguard_wandb"),
)
_address, _token, role, _rank, _size = os.environ["_RANKGUARD_JOB"].split()
is_victim = False  # it is exiting with what reads like the result of a peer's death


def install(load: "Callable[[str], Any]") -> None:
    if sys.implementation.name != "cpython" or not _is_first_interpreter():
        return
    after = _rankguard_imports.after
    _rankguard_exits.watch()
    _rankguard_exits.on_exit(_report_exit)
    after("threading", _rankguard_exits.go_before_threads)
    # Only through threading can we go before the program's own exit handlers.
    if "threading" not in sys.modules:
        del sys.modules["atexit"]
        main = _thread.get_ident()  # threading takes whichever thread imports it for the main one
        after("atexit", lambda _: _thread.get_ident() == main and __import__("threading"))
    if role != "server":
        after("mpi4py.MPI", _report_world)
    if role == "each" and _size != "1":
        after("mpi4py.MPI", lambda _: _answer_between_calls())
    if role == "each":
        after("rankguard", lambda _: report(["imported", 1], hold=False))
    for tracker in ("mlflow", "wandb"):
        after(tracker, lambda _: load("_rankguard_notes"))
    for library, name in _ADAPTERS:
        adapt(library, lambda _, name=name: load(name).install())  # type: ignore[misc]
    _keep_lines()
    crashes = load("_rankguard_crashes")
    after("mpi4py", lambda _: crashes.step_aside())
    if role != "helper":
        after("mpi4py.MPI", lambda _: crashes.watch())
    if os.environ.get("_RANKGUARD_PARENT") == str(os.getppid()):
        crashes.watch()
        if "_RANKGUARD_WARM" in os.environ:
            _warm(load, os.environ["_RANKGUARD_WARM"])


def adapt(module: str, install: "Callable[[Any], object]") -> None:
    """A version that the adapter does not fit runs as it would without us. The record says so."""

    def try_it(loaded: "Any") -> None:
        try:
            install(loaded)
        except Exception as error:
            library = module.partition(".")[0]
            version = getattr(sys.modules[library], "__version__", "of an unknown version")
            report(["misfit", library, f"{library} {version}: {error!r}"[:300]], hold=False)

    _rankguard_imports.after(module, try_it)


def _warm(load: "Callable[[str], Any]", lines: str) -> None:
    """A standby goes on from here to the script's imports, and is held after them."""
    load("_rankguard_hurry").install()
    extras = load("_rankguard_extras")
    if lines == "live":
        report(["began", "\0".join(sys.orig_argv)], hold=True)
        extras.report_when_loaded()
        return
    send = report
    unsent: list[list[object]] = []  # the supervisor's socket is still the live rank's

    def on_rank() -> None:
        global _address, _token
        _address, _token, *_ = os.environ["_RANKGUARD_JOB"].split()
        globals()["report"] = send
        for words in unsent:
            send(words, hold=False)
        extras.report_when_loaded()

    globals()["report"] = lambda words, hold: unsent.append(words)
    try:
        load("_rankguard_leading_imports")
        load("_rankguard_standby").Standby(list(map(int, lines.split())), on_rank).begin()
    except BaseException:
        os._exit(1)


def call(purpose: str) -> "_socket.socket":
    """A connection to the supervisor."""
    sock = _socket.socket(_socket.AF_UNIX)
    try:
        sock.settimeout(_HOLD)
        sock.connect("\0" + _address)
        sock.sendall(f'["{_token}", "{purpose}"]\n'.encode(), _socket.MSG_NOSIGNAL)
    except BaseException:
        sock.close()
        raise
    return sock


def _is_first_interpreter() -> bool:
    """Before 3.12, interpreters share their built-in types, and so see the first one's watch."""
    is_main = getattr(_thread, "_is_main_interpreter", lambda: True)()
    return is_main and not _rankguard_exits.is_watched()


def _keep_lines() -> None:
    """A rank that is ended for a peer's failure may be in C, where nothing could flush for it."""
    stat = os.fstat(1)
    if os.environ.get("_RANKGUARD_STDOUT") == f"{stat.st_dev}:{stat.st_ino}":
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def report(words: "list[object]", hold: bool) -> bytes:
    """Text goes as hex, so that no module of the program's can stand in for json."""
    fields = (f'"{word.encode(errors="replace").hex()}"' if isinstance(word, str) else f"{word:d}"
              for word in words[1:])  # fmt: skip
    line = f'["{words[0]}", {", ".join(fields)}]\n'
    sock = call("hook")
    try:
        sock.sendall(line.encode(), _socket.MSG_NOSIGNAL)
        return sock.recv(64) if hold else b""
    finally:
        sock.close()


def _report_world(mpi: "Any") -> None:
    if mpi.Is_initialized():
        must_fit = role == "each" and "torch.distributed" not in sys.modules  # a world of its own
        size = mpi.COMM_WORLD.size if must_fit else int(_size)
        report(["world", size, mpi.get_vendor()[0]], hold=True)


def _answer_between_calls() -> None:
    """Once a peer has failed, the supervisor asks by SIGURG whether we ever come back from MPI."""
    import _signal  # type: ignore[import-not-found]

    def answer(*_: object) -> None:
        try:  # noqa: SIM105
            report(["returned", 1], hold=False)
        except Exception:
            pass

    if _signal.getsignal(_signal.SIGURG) == _signal.SIG_DFL:
        _signal.signal(_signal.SIGURG, answer)
        _signal.siginterrupt(_signal.SIGURG, False)
        report(["answers", 1], hold=False)


def _report_exit(status: int, error: "BaseException | None") -> None:
    global is_victim
    try:
        if error is not None and status:
            _flush()
            # Held, with our sockets open, until it is known who failed before us.
            words = ["failing", status, *describe(error), _batch(error), _in_world()]
            is_victim = b"victim" in report(words, hold=True)
        elif _runs_only_exit_handlers():
            report(["leaving", status], hold=False)
    except Exception:  # the job is over, or the program has left us no descriptor or module
        pass


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except Exception:  # closed or replaced
            pass


def _runs_only_exit_handlers() -> bool:
    """A program whose main thread has returned may still do all its work in others."""
    threading = sys.modules.get("threading")
    return bool(threading and sum(not thread.daemon for thread in threading.enumerate()) == 1)


def describe(error: BaseException) -> "tuple[str, str]":
    """How it ended, if by an exception, and what Python printed."""
    if isinstance(error, SystemExit):
        return "", error.code[-32000:] if isinstance(error.code, str) else ""
    if isinstance(error, KeyboardInterrupt):  # after an import, Python may forget to die of INT
        return "raised KeyboardInterrupt", ""
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return f"raised {type(error).__name__}: {str(error)[:300]}".split("\n")[0], text[-32000:]


def _batch(error: "BaseException | None") -> str:
    """The failed batch whose error the task let out."""
    for _ in range(20):
        if error is not None and not hasattr(error, "_rankguard_batch"):
            error = error.__context__
    return getattr(error, "_rankguard_batch", "")


def _in_world() -> bool:
    """Whether this is the rank itself, and not some tool that the rank runs."""
    mpi, torch = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return True
    if not (torch and getattr(torch, "is_initialized", bool)()):
        return False
    return int(_size) > 1 and (torch.get_rank(), torch.get_world_size()) == (int(_rank), int(_size))
