"""Lets the children that a call starts with multiprocessing use the script's functions and classes.

A forked child inherits the rank's copies. A spawned one is given them as it starts, and does not
run the script. After that a copy travels as its key, so that it keeps the globals that a pool's
initializer has set. Only a copy that came after a running child had started travels whole.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
from types import FunctionType

from rankguard._wire import script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rankguard._wire.script import Key

_CACHED = type(functools.cache(int))
_late: set[Key] = set()  # a child that was running when these came does not have them
_kept: list[Any] = []  # in a child: the copies that nothing else holds


def install() -> None:
    """Imports nothing: each part waits until a call has imported multiprocessing."""
    if imports := sys.modules.get("_rankguard_imports"):
        imports.after("multiprocessing.reduction", _send_keys)
        imports.after("multiprocessing.spawn", _send_copies_at_start)


def _send_keys(reduction: Any) -> None:
    reduction.ForkingPickler.reducer_override = staticmethod(_reduce)
    script.on_arrival.append(_note_if_late)


def _note_if_late(key: Key) -> None:
    if sys.modules["multiprocessing.process"]._children:
        _late.intersection_update(list(script.copies))
        _late.add(key)


def _reduce(value: Any) -> Any:
    is_definition = type(value) in (FunctionType, _CACHED) or isinstance(value, type)
    if not (is_definition and (key := script.key_of(value))):
        return NotImplemented
    return _find, (key, _dumps(value) if key in _late else None)


def _find(key: Key, whole: bytes | None) -> Any:
    if (value := script.copies.get(key)) is not None:
        return value
    if whole is None:
        return script.newest(key[0])
    known, value = list(script.copies.items()), pickle.loads(whole)
    for (name, *_), other in known:
        if name == key[0] and _code(value) is not None and _code(value) == _code(other):
            return other
    for _, other in known:  # so that it sees what the initializer has set
        if type(value) is type(other) is FunctionType:
            value.__globals__.update(_assigned_globals(other))
    _keep(key, value)
    return value


def _code(value: Any) -> Any:
    """What tells a function from another of its name. Wrappers may all share their own code."""
    if hasattr(value, "__wrapped__"):
        return _code(value.__wrapped__)
    return None if getattr(value, "__closure__", None) else getattr(value, "__code__", None)


def _assigned_globals(function: FunctionType) -> dict[str, Any]:
    import dis

    steps = dis.get_instructions(function)
    names = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def _keep(key: Key, value: Any) -> None:
    _kept.append(value)
    script.add(key, value)


def _send_copies_at_start(spawn: Any) -> None:
    prepare = spawn.get_preparation_data

    def with_copies(name: str) -> Any:
        return prepare(name) | {"rankguard": _Copies()}

    spawn.get_preparation_data = with_copies


class _Copies:
    def __reduce__(self) -> Any:
        return _receive_copies, (sys.path, os.getcwd(), _dumps(dict(script.copies.items())))


def _receive_copies(path: list[str], folder: str, data: bytes) -> None:
    sys.path[:] = path  # multiprocessing does this too, but too late for us
    os.chdir(folder)
    install()
    for key, value in pickle.loads(data).items():
        _keep(key, value)


def _dumps(value: Any) -> bytes:
    """A global that cannot be pickled, such as a file that a call has opened, becomes None."""
    from rankguard._wire import pickler

    return pickler.dumps_what_it_can(value)
