"""The start-up hook of every Python process in a job. The supervisor puts it on PYTHONPATH.

It lets the supervisor ask for the process's stack, and reports a failure when it happens, which
can be long before the exit: a failed MPI program blocks in MPI_Finalize.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STACK_SIGNAL = _signal.SIGRTMIN + 9  # the supervisor's side is in rank/stacks.py
_HOLD = 2.0
# A library, and the neighbour whose install() runs once the program has imported it.
_ADAPTERS = {"torch.distributed": "_rankguard_torch", "mlflow": "_rankguard_mlflow"}


def _call(purpose: str) -> _socket.socket:
    sock = _socket.socket(_socket.AF_UNIX)
    sock.connect("\0" + _address)
    sock.sendall(f'["{_token}", "{purpose}"]\n'.encode())
    return sock


def _report(*message: object) -> _socket.socket:
    """Tell the supervisor, and hold on until it answers, so that we fail before our peers do."""
    import json

    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
    sock = _call("hook")
    sock.sendall(json.dumps(message).encode() + b"\n")
    sock.settimeout(_HOLD)
    try:  # noqa: SIM105
        sock.recv(64)
    except OSError:
        pass
    return sock


def _in_world() -> bool:
    """Whether this is the rank itself, and not some tool whose failure its caller expects."""
    mpi, torch = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return True
    return bool(torch and getattr(torch, "is_initialized", bool)())


def _on_failure(status: int, error: BaseException) -> None:
    global _farewell
    text, batch = "", None
    if not isinstance(error, SystemExit):
        import traceback

        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    elif isinstance(error.code, str):
        text = error.code
    link: BaseException | None = error
    for _ in range(20):
        if link is not None and not batch:
            batch, link = getattr(link, "_rankguard_batch", None), link.__context__
    headline = f"{type(error).__name__}: {str(error)[:300]}" if text else ""
    try:  # noqa: SIM105
        _farewell = _report("failing", status, headline, text[-32000:], batch, _in_world())
    except OSError:
        pass


def _at_exit() -> None:
    # Registered first, so run last: the supervisor holds its TERM back until the others are done.
    if _farewell:
        _farewell.close()


def _check_world(mpi: "Any") -> None:
    if not mpi.Is_initialized():
        return
    alone = _role == "each" and mpi.COMM_WORLD.size != int(_size)
    try:
        if alone and "torch.distributed" not in sys.modules:  # which has a world of its own
            _report("wrong-size", mpi.COMM_WORLD.size, mpi.get_vendor()[0]).close()
        else:
            _report("initialized").close()
    except OSError:
        pass


def _adapt(name: str) -> None:
    """Run a neighbour of this file, though its folder has left the path by now."""
    machinery = sys.modules["_frozen_importlib_external"]
    loader = machinery.SourceFileLoader(name, f"{os.path.dirname(__file__)}/{name}.py")
    module = sys.modules[name] = type(sys)(name)
    loader.exec_module(module)
    module.install()


def _install() -> None:
    import _rankguard_exits  # type: ignore[import-not-found]
    import _rankguard_imports  # type: ignore[import-not-found]

    stacks = _call("stacks").detach()

    def in_forked_child() -> None:
        if faulthandler.unregister(_STACK_SIGNAL):  # type: ignore[func-returns-value]
            os.close(stacks)

    faulthandler.register(_STACK_SIGNAL, stacks)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_forked_child)
    for library, name in _ADAPTERS.items():
        _rankguard_imports.after(library, lambda _, name=name: _adapt(name))
    if _role != "server":
        _rankguard_exits.on_failure(_on_failure)
        atexit.register(_at_exit)
        _rankguard_imports.after("mpi4py.MPI", _check_world)


def _step_aside() -> None:
    """Run the sitecustomize that this one hides, as Python would have."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_farewell: "_socket.socket | None" = None
if __name__ == "sitecustomize":
    try:
        _address, _token, _role, _, _size = os.environ["_RANKGUARD_JOB"].split()
        _install()
    except (KeyError, ValueError, OSError):  # outside a job, or after it
        pass
    _step_aside()
