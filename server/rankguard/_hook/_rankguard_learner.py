"""With --warm: tells the supervisor which libraries the program imports, for a standby to load.

Only an import that the program makes itself is told, and only once it has come to its end.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD = os.path.dirname(os.__file__) + "/"
_INSTALLED = ("/site-packages/", "/dist-packages/")


def install(loaded_ahead: "Any") -> None:
    """`loaded_ahead` has a standby's modules, if this process was one."""
    sys.meta_path.insert(0, _Learner(loaded_ahead))


def _is_library(spec: "Any") -> bool:
    path = (
        spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), "")
    )
    is_installed = (
        not path or path.startswith(_STANDARD) or any(part in path for part in _INSTALLED)
    )
    return is_installed and spec.name.partition(".")[0] != "rankguard"


def _importing_library() -> bool:
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "_load_unlocked" and _is_library(frame.f_locals["spec"]):
            return True
        frame = frame.f_back
    return False


class _Learner:
    def __init__(self, loaded_ahead: "Any") -> None:
        self._ahead, self._pid = loaded_ahead, os.getpid()
        self._environ = dict(os.environ)
        self._foreign = ""  # a module of the user's that the library being imported has imported

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        imports = sys.modules["_rankguard_imports"]
        spec = imports.find_after(self, name, path, target)
        if self._ahead and self._ahead.has(name):
            return self._ahead.adapt(name, spec)
        if not spec or os.getpid() != self._pid:
            return spec
        if not _is_library(spec):
            self._foreign = name if _importing_library() else self._foreign
        elif not _importing_library() and name not in sys.modules:
            self._foreign, now = "", dict(os.environ)
            changed = [n for n in {*now, *self._environ} if now.get(n) != self._environ.get(n)]
            imports.once_loaded(spec, lambda _: self._report(name, changed))
        return spec

    def _report(self, name: str, changed: "list[str]") -> None:
        words = ["loaded", name, "\0".join(changed), self._foreign]
        sys.modules["_rankguard_watch"].report(words, hold=False)
