"""With --warm: the modules that PyTorch imports only when they are first used.

They take longer than PyTorch itself, so a standby loads them too, though the script's own
statements come first in a cold start. That is right only if those statements change nothing that
the modules read. The live rank says what its statements had changed when it came to them.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MODULE = "torch._dynamo"
_ABSENT = "\1"  # in place of a variable's value
_SETTINGS = ("TORCH", "PYTORCH", "TRITON", "INDUCTOR", "AOT", "SYMPY", "MPMATH", "TMPDIR")
_NOT_OURS = ("TORCHELASTIC_",)  # scripts name these in order to read them


def report_when_loaded() -> None:
    """In the live rank."""
    before, pid = dict(os.environ), os.getpid()

    def report(_: object) -> None:
        names = [n for n in {*before, *os.environ} if before.get(n) != os.environ.get(n)]
        changes = "\0".join(f"{name}={os.environ.get(name, _ABSENT)}" for name in names)
        files = (namespace(module).get("__file__") for module in list(sys.modules.values()))
        own = [f for f in files if isinstance(f, str) and "-packages/" not in f]
        own = [f for f in own if f.endswith(".py") and not f.startswith(os.__file__[:-5])]
        if os.getpid() == pid:
            words = ["loaded", changes, os.getcwd(), "\0".join(own)]
            sys.modules["_rankguard_watch"].report(words, hold=False)

    sys.modules["_rankguard_imports"].after(MODULE, report)


def load(changes: str, folder: str, sources: str) -> str:
    """In a standby. Returns why the modules should not have been loaded, if so."""
    if folder != os.getcwd():
        return "reads the working folder, which the program changes first"
    texts = [_read(path) for path in sources.split("\0") if path]
    reads = _import_noting_variables()
    for name, _, value in (change.partition("=") for change in changes.split("\0")):
        if name in reads and os.environ.get(name, _ABSENT) != value:
            return f"reads {name}, which the program sets first"
    # The program may set one of these only when it resumes, which no live rank has done yet.
    for name in sorted(reads):
        is_setting = name.startswith(_SETTINGS) and not name.startswith(_NOT_OURS)
        if is_setting and any(name.encode() in text for text in texts):
            return f"reads {name}, which the program may set first"
    return ""


def namespace(module: object) -> "dict[str, Any]":
    """Without waking a module that loads lazily."""
    is_module = issubclass(type(module), type(sys))
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _import_noting_variables() -> "set[str]":
    reads = set()
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def noting(environ: "Any", name: "Any") -> "Any":
        reads.add(os.fsdecode(name))
        return get(environ, name)

    kind.__getitem__ = noting
    try:
        __import__(MODULE)
    finally:
        kind.__getitem__ = get
    return reads
