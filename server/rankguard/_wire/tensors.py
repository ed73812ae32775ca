"""A large CPU tensor as a buffer. PyTorch's own pickle holds a copy of it, and makes two more."""

import ctypes
import sys
from pickle import PickleBuffer
from typing import Any

_SMALL = 128 << 10


def reduce(tensor: Any) -> Any:
    torch: Any = sys.modules["torch"]
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor)
    if is_special or tensor.device.type != "cpu" or tensor.layout != torch.strided:
        return NotImplemented
    size = tensor.numel() * tensor.element_size()
    if size < _SMALL or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return NotImplemented
    memory: Any = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return _rebuild, (PickleBuffer(memory), tensor.dtype, tuple(tensor.shape))


def _rebuild(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    return __import__("torch").frombuffer(buffer, dtype=dtype).view(shape).detach()
