"""cloudpickle, with the file names that tracebacks and stacks need. It drops them from 3.1.3 on."""

import functools
import io
import marshal
from collections.abc import Callable
from pickle import PickleBuffer
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from rankguard._wire import script

_CACHED = type(functools.cache(int))
_REBUILDERS = "cloudpickle.cloudpickle", script.__name__


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType and value.__globals__.get("__name__") in _REBUILDERS:
            return NotImplemented  # by name, which cloudpickle is slow to decide
        if kind is CodeType:  # the task and the ranks run one version of Python
            return marshal.loads, (marshal.dumps(value),)
        if kind.__name__ == "Tensor" and kind.__module__ == "torch":
            from rankguard._wire import tensors

            return tensors.reduce(value)
        if kind is _CACHED and value.__module__ == "__main__":  # it would go by its name alone
            parts = _cached, (value.__wrapped__, value.cache_parameters()), None, None, None, None
            return script.note(value, parts)
        if kind is FunctionType and value.__globals__.get("__name__") == "__main__":
            self.globals_ref.setdefault(id(value.__globals__), script.Globals())
        parts = super().reducer_override(value)
        if (
            parts is not NotImplemented
            and len(parts) == 6
            and (kind is FunctionType or isinstance(value, type))
        ):
            return script.note(value, parts)
        return parts


class _WithBareClasses(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        parts = super().reducer_override(value)
        if isinstance(value, type) and script.key_of(value):
            return script.bare(parts)
        return parts


class _Lenient(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        parts = super().reducer_override(value)
        if parts is NotImplemented and not isinstance(value, type | FunctionType):
            reduce = self.dispatch_table.get(type(value))
            try:
                reduce(value) if reduce else value.__reduce_ex__(5)
            except Exception:
                return type(None), ()
        return parts


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def dumps(
    value: object,
    keep_in_band: Callable[[PickleBuffer], bool] | None,
    start_over: Callable[[], object] = lambda: None,
) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), 5, keep_in_band).dump(value)
    except Exception:
        if not script.copies:
            raise
        # The fault may lie in a global that the methods of a result's class use.
        start_over()
        _WithBareClasses(file := io.BytesIO(), 5, keep_in_band).dump(value)
    return file.getvalue()


def dumps_what_it_can(value: object) -> bytes:
    """None takes the place of each object within it that cannot be pickled."""
    file = io.BytesIO()
    _Lenient(file, 5).dump(value)
    return file.getvalue()
