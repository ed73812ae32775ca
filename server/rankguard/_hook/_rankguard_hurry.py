"""With --warm: a rank that fails only because its peer has died holds up the restart.

Its threads and exit handlers run as ever. After them, Python would spend most of a second on
collecting PyTorch's cycles. All that matters among those are open files, so we see to these.
"""

import _io
import gc
import sys


def install() -> None:
    sys.modules["_rankguard_exits"].atexit.register(_after_all_handlers)


def _after_all_handlers() -> None:
    if not sys.modules["_rankguard_watch"].is_victim:
        return
    kinds = [_io._IOBase]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    known = set(kinds)
    files = [each for each in gc.get_objects() if type(each) in known]
    packers = [each for each in files if type(each).__module__ in ("gzip", "bz2", "lzma")]
    for some, act in ((files, "flush"), (packers, "close"), (files, "flush")):
        for file in some:
            try:  # noqa: SIM105
                getattr(file, act)()
            except Exception:  # it is closed already
                pass
    gc.freeze()
