"""With --warm: a rank that fails only because its peer has died holds up the restart.

Its threads and exit handlers run as ever. After them, Python would spend most of a second on
collecting PyTorch's cycles. We see to the open files among those. If any other object has a
finalizer that may matter, Python collects as ever.
"""

import _io
import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HARMLESS = ("torch", "socket", "_socket", "weakref")  # their finalizers free only what exit frees


def install() -> None:
    sys.modules["_rankguard_exits"].atexit.register(_after_all_handlers)


def _after_all_handlers() -> None:
    if not sys.modules["_rankguard_watch"].is_victim:
        return
    kinds = [_io._IOBase]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    known = set(kinds)
    objects = _with_finalizers(known)
    if any(_may_matter(each) for each in objects if type(each) not in known):
        return
    files = [each for each in objects if type(each) in known]
    packers = [each for each in files if type(each).__module__ in ("gzip", "bz2", "lzma")]
    for some, act in ((files, "flush"), (packers, "close"), (files, "flush")):
        for file in some:
            try:  # noqa: SIM105
                getattr(file, act)()
            except Exception:  # it is closed already
                pass
    gc.freeze()


def _with_finalizers(known: "set[Any]") -> "list[Any]":
    from itertools import compress  # there are some 400,000 objects

    objects = gc.get_objects()
    kinds = list(map(type, objects))
    final = known | {k for k in set(kinds) if any("__del__" in vars(base) for base in k.__mro__)}
    return list(compress(objects, map(final.__contains__, kinds)))


def _may_matter(thing: object) -> bool:
    if type(thing).__name__ == "generator":  # one that is suspended may have a `finally`
        frame = getattr(thing, "gi_frame", None)
        module = frame.f_globals.get("__name__") if frame else "torch"
    else:
        module = type(thing).__module__
    return str(module).partition(".")[0] not in _HARMLESS
