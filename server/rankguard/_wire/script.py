"""The script's functions and classes, which travel by value since no rank runs the script.

Plain pickle looks them up by name in `__main__`. So a rank's `__main__` answers with the newest
copy that is still in use. Copies are held weakly, because their globals may be large.
"""

from __future__ import annotations

import contextvars
import itertools
import os
import sys
import weakref

from rankguard._wire import job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Key = tuple[str, int, int]  # a name, the process in which the copy arrived, and a serial number

copies: weakref.WeakValueDictionary[Key, Any] = weakref.WeakValueDictionary()
_keys: weakref.WeakKeyDictionary[Any, Key] = weakref.WeakKeyDictionary()
on_globals: list[Callable[[dict[str, Any]], object]] = []
on_arrival: list[Callable[[Key], object]] = []
_shared_globals = contextvars.ContextVar["dict[str, Any] | None"]("globals", default=None)
_serials = itertools.count()
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_IS_RANK = job.role == "server"  # or a rank's child


class Globals(dict):  # type: ignore[type-arg]
    """Stands for the script's globals in a pickle, so that `Call` can choose where they go."""

    def __reduce__(self) -> Any:
        return _globals, (dict(self),)


def _globals(names: dict[str, Any]) -> dict[str, Any]:
    if (shared := _shared_globals.get()) is None:
        shared = {}
    for callback in () if shared else on_globals:
        callback(shared)
    shared.update(names)
    return shared


class Call:
    """A function and its items are pickled apart, and must still have the same globals."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {}
        self._of_items: set[str] = set()

    def load(self, load: Callable[..., Any], *arguments: Any) -> Any:
        token = _shared_globals.set(self._globals)
        try:
            return load(*arguments)
        finally:
            _shared_globals.reset(token)

    def load_item(self, load: Callable[..., Any], *arguments: Any) -> Any:
        """An item does not overwrite what the function has brought, or has set."""
        kept = {name: self._globals[name] for name in self._globals.keys() - self._of_items}
        try:
            return self.load(load, *arguments)
        finally:
            self._of_items = self._globals.keys() - kept.keys()
            self._globals.update(kept)


def note(value: Any, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Change how a function or class is rebuilt, so that `_arrive` sees it."""
    is_class, name = isinstance(value, type), getattr(value, "__qualname__", "")
    if is_class and not _IS_RANK:
        _own_classes.add(value)
    if _IS_RANK or vars(sys.modules["__main__"]).get(name) is not value:
        name = ""
    if not (name or is_class):
        return parts
    make, arguments, state, _, _, set_state = parts
    return make, arguments, (name, set_state, state), None, None, _arrive


def bare(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """A class without its methods, for the client that has sent it."""
    return parts[0], parts[1], (), None, None, _expect_known


def _expect_known(value: type, _: object) -> None:
    if value not in _own_classes and not key_of(value):
        raise TypeError(f"cannot pickle the class {value.__name__}, and this process lacks it")


def _arrive(value: Any, details: tuple[str, Any, Any]) -> None:
    name, set_state, state = details
    if isinstance(value, type) and value in _own_classes:
        return  # it has come back with a result, and the rank's copy must not overwrite it
    if set_state:
        set_state(value, state)
    if name and _IS_RANK and not key_of(value):
        add(key := (name, os.getpid(), next(_serials)), value)
        for callback in on_arrival:
            callback(key)


def add(key: Key, value: Any) -> None:
    copies[key] = value
    _keys[value] = key
    names = vars(sys.modules["__main__"])
    names.pop(key[0], None)  # one of the server's own
    names["__getattr__"] = newest


def key_of(value: Any) -> Key | None:
    return _keys.get(value)


def newest(name: str) -> Any:
    for key in reversed(list(copies)):
        if key[0] == name and (value := copies.get(key)) is not None:
            return value
    raise AttributeError(f"no function or class of the script named {name!r} has been sent here")
