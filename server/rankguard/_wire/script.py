"""The script's functions and classes, which travel by value since no rank runs the script.

Plain pickle looks them up by name in `__main__`. So a rank's `__main__` answers with the newest
copy that is still in use. Copies are held weakly, because their globals may be large.
"""

from __future__ import annotations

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
on_arrival: list[Callable[[Key], object]] = []
_serials = itertools.count()
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_IS_RANK = job.role == "server"  # or a rank's child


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
    return _keys.get(value) if type(value).__hash__ is not None else None


def newest(name: str) -> Any:
    for key in reversed(list(copies)):
        if key[0] == name and (value := copies.get(key)) is not None:
            return value
    raise AttributeError(f"no function or class of the script named {name!r} has been sent here")
