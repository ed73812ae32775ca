"""An exception on its way from a rank to an executor's future."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

from rankguard._wire import pickler


def pack(error: BaseException) -> bytes:
    """It keeps its class even if it cannot be pickled whole. Empty if the class cannot be."""
    if data := _round_trip(error):
        return data
    args = tuple(arg if _round_trip(arg) else _words(arg) for arg in error.args)
    attributes = {name: value for name, value in vars(error).items() if _round_trip(value)}
    if isinstance(error, OSError):  # it keeps these outside its dict
        names = "errno", "strerror", "filename"
        attributes |= {name: getattr(error, name) for name in names if getattr(error, name)}
    return _round_trip(_Pieces(type(error), args, attributes))


def unpack(data: bytes) -> BaseException | None:
    """None if this process cannot rebuild it, as when only the rank has its module."""
    with contextlib.suppress(Exception):
        if isinstance(error := pickle.loads(data), BaseException):
            return error
    return None


def _round_trip(value: object) -> bytes:
    """Loading is where an exception fails whose constructor has arguments of its own."""
    try:
        pickle.loads(data := pickler.dumps(value, None))
    except Exception:
        return b""
    return data


def _words(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


class _Pieces:
    def __init__(self, *pieces: object) -> None:
        self._pieces = pieces

    def __reduce__(self) -> Any:
        return _assemble, self._pieces


def _assemble(kind: type[BaseException], args: Any, attributes: dict[str, Any]) -> BaseException:
    built_in = next(
        base
        for base in kind.__mro__
        if base.__module__ == "builtins" and issubclass(base, BaseException)
    )
    error = built_in.__new__(kind, *args)
    for name, value in (attributes | {"args": args}).items():
        object.__setattr__(error, name, value)
    return error
