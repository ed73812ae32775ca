"""cloudpickle, with the file names that tracebacks and stacks need. It drops them from 3.1.3 on."""

import io
import marshal
from collections.abc import Callable
from pickle import PickleBuffer
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if type(value) is CodeType:  # the task and the ranks run one version of Python
            return marshal.loads, (marshal.dumps(value),)
        if type(value).__name__ == "Tensor" and type(value).__module__ == "torch":
            from rankguard._wire import tensors

            return tensors.reduce(value)
        return super().reducer_override(value)


def dumps(value: object, keep_in_band: Callable[[PickleBuffer], bool] | None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5, keep_in_band).dump(value)
    return file.getvalue()
