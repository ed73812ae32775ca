"""Calls back when the program imports a module, so that the hook need import nothing itself."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_waiting: "dict[str, list[Callable[[Any], object]]]" = {}


def after(name: str, callback: "Callable[[Any], object]") -> None:
    """Call back once with the module, as soon as it is loaded. The program never sees an error."""
    _waiting.setdefault(name, []).append(callback)
    if name in sys.modules:
        _loaded(name)
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _loaded(name: str) -> None:
    for callback in _waiting.pop(name, ()):
        try:  # noqa: SIM105
            callback(sys.modules[name])
        except Exception:  # a version that we do not know runs as it would without us
            pass


def once_loaded(spec: "Any", callback: "Callable[[Any], object]") -> None:
    """The same, for a module that has just been found."""
    _waiting.setdefault(spec.name, []).append(callback)
    _watch(spec)


def find_after(ours: "Any", name: str, path: "Any", target: "Any") -> "Any":
    """What the finders behind ours find."""
    for finder in sys.meta_path[sys.meta_path.index(ours) + 1 :]:
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


def _watch(spec: "Any") -> None:
    if hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, _Loader):
        spec.loader = _Loader(spec.loader)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        spec = find_after(cls, name, path, target) if name in _waiting else None
        if spec:
            _watch(spec)
        return spec


class _Loader:
    """Stands in for a module's loader, until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        spec = module.__spec__
        if spec.loader is self:  # or another watcher of imports stands round us
            module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        _loaded(spec.name)
