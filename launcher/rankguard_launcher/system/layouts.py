"""Where each version of 64-bit CPython keeps what a stack is made of."""

from collections.abc import Sequence
from types import SimpleNamespace

WORDS = 100
_OLDEST, _FIRST_TO_PUBLISH, _NEWEST = 8, 13, 15
_COOKIE = int.from_bytes(b"xdebugpy", "little")
NA = None
# Up to 3.12 these are offsets in bytes, from the headers by offsetof(). Later versions publish
# their offsets in _Py_DebugOffsets, and these say which of its words holds each.
# fmt: off
_TABLE = {
    #                    3.8  3.9 3.10 3.11 3.12 3.13 3.14 3.15
    "interpreters":     ( 32,  32,  32,  40,  40,   5,   5,   5),  # _PyRuntimeState
    "next_interpreter": (  0,   0,   0,   0,   0,   8,   8,   8),  # PyInterpreterState
    "threads":          (  8,   8,   8,  16,  72,   9,   9,   9),
    "next_thread":      (  8,   8,   8,   8,   8,  21,  24,  24),  # PyThreadState
    "frame":            ( 24,  24,  24,  56,  56,  23,  26,  26),
    "c_frame":          ( NA,  NA,  NA,   8,   0,  NA,  NA,  NA),  # _PyCFrame, one hop on the way
    "caller":           ( 24,  24,  24,  48,   8,  29,  32,  40),  # a frame
    "code":             ( 32,  32,  32,  32,   0,  30,  33,  41),
    "position":         (104, 104,  96,  56,  56,  31,  34,  42),
    "status":           (116, 116, 108,  69,  70,  33,  36,  44),  # f_executing, f_state or owner
    "copy":             ( NA,  NA,  NA,  NA,  NA,  NA,  38,  46),  # tlbc_index; 0 with a GIL
    "file":             (104, 104, 104, 112, 112,  35,  40,  48),  # PyCodeObject
    "name":             (112, 112, 112, 120, 120,  36,  41,  49),
    "first_line":       ( 40,  40,  40,  72,  68,  39,  44,  52),
    "line_table":       (120, 120, 120, 136, 136,  38,  43,  51),
    "bytecode":         ( NA,  NA,  NA, 184, 192,  43,  48,  56),
    "copies":           ( NA,  NA,  NA,  NA,  NA,  NA,  49,  57),  # co_tlbc; 0 with a GIL
    "object_type":      (  8,   8,   8,   8,   8,  45,  51,  59),  # PyObject
    "content":          ( 32,  32,  32,  32,  32,  66,  76,  88),  # PyBytesObject
    "length":           ( 16,  16,  16,  16,  16,  69,  79,  91),  # that, and PyASCIIObject
    "kind":             ( 32,  32,  32,  32,  32,  68,  78,  90),
    "ascii_content":    ( 48,  48,  48,  48,  40,  70,  80,  92),
}
# No version publishes these. They are in bytes: the first from `frame`, and the next two from the
# end of an object's head.
_UNPUBLISHED = {
    #                    3.8  3.9 3.10 3.11 3.12 3.13 3.14 3.15
    "handled":          (120, 120, 120,  64,  48,  48,  48,  72),  # PyThreadState.exc_info
    "traceback":        ( 16,  16,  16,  24,  24,  24,  24,  24),  # PyBaseExceptionObject
    "items":            (  8,   8,   8,   8,   8,   8,  16,  16),  # PyTupleObject
    "exception":        (  8,   8,   8,   0,   0,   0,   0,   0),  # _PyErr_StackItem
    "previous":         ( 24,  24,  24,   8,   8,   8,   8,   8),
}
# fmt: on


def of(minor: int, runtime: Sequence[int]) -> SimpleNamespace | None:
    """The offsets of Python 3.minor, whose _PyRuntime begins with these WORDS words."""
    if not _OLDEST <= minor <= _NEWEST:
        return None
    column = {field: row[minor - _OLDEST] for field, row in _TABLE.items()}
    if minor >= _FIRST_TO_PUBLISH:
        if runtime[0] != _COOKIE:
            return None
        column = {field: word and runtime[word] for field, word in column.items()}
    return SimpleNamespace(
        **column, **{name: row[minor - _OLDEST] for name, row in _UNPUBLISHED.items()}
    )
