"""Lets the program run for as long as it only imports, and calls back before it does anything else.

Python itself runs the script, so the libraries load in the program's order and from its frames.
A trace function watches the lines of the user's own modules. It is off while a library loads.
"""

import _thread
import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STANDARD = os.path.dirname(os.__file__) + "/"
_INSTALLED = ("/site-packages/", "/dist-packages/")
# A line may run ahead if it needs no other instructions than these lines do. None is a call.
_HARMLESS = """
"text"
import a.b.c as d
from a import b, c
from a import *
try:
    import a
except E:
    a = None
if a:
    b = 1
if not a:
    b = True
def f(): pass
"""
_INSTRUCTIONS = {*compile(_HARMLESS, "", "exec").co_code[::2]}
_INSTRUCTIONS |= {*compile("\n".join(f"a{n} = 1" for n in range(257)), "", "exec").co_code[::2]}


def is_library(path: str) -> bool:
    return path.startswith((_STANDARD, "<frozen ")) or any(part in path for part in _INSTALLED)


class LeadingImports:
    """It is a finder only to learn of each module. `listener` is the standby."""

    def __init__(self, listener: "Any") -> None:
        self.sought: set[str] = set()  # the names of top-level modules, found or not
        self._listener, self._thread = listener, _thread.get_ident()
        self._is_over = False
        self._real_import: Any = None  # while ours stands in for it
        self._users_files: set[str] = set()
        self._frames: list[Any] = []  # the user's modules that are running

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self._watch()

    def stop_watching(self) -> None:
        self._is_over = True
        self._look_away()
        while self._frames:
            self._frames.pop().f_trace = None

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        self.sought.add(name.partition(".")[0])
        spec = sys.modules["_rankguard_imports"].find_after(self, name, path, target)
        if _thread.get_ident() == self._thread:
            self._listener.before_module()
            origin = spec.origin if spec and spec.has_location else ""
            if origin and not is_library(origin) and not self._is_over:
                self._users_files.add(origin)
                if origin.endswith(".py") and not sys.gettrace():
                    sys.settrace(self._on_call)
                elif sys.gettrace() != self._on_call or not origin.endswith(".py"):
                    self._end()
        return spec

    def _watch(self) -> None:
        if sys.gettrace() not in (None, self._on_call):  # a debugger's, or a coverage tool's
            self._end()
        if self._is_over:
            return
        if not self._real_import:
            self._real_import = builtins.__import__
            builtins.__import__ = self._import
        sys.settrace(self._on_call)
        for frame in self._frames:
            frame.f_trace = self._on_line

    def _look_away(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        if self._real_import and builtins.__import__ == self._import:
            builtins.__import__ = self._real_import
        self._real_import = None

    def _end(self) -> None:
        self.stop_watching()
        self._listener.hold()

    def _import(self, name: str, *args: "Any", **kwargs: "Any") -> "Any":
        self._look_away()
        if not self._is_over and not self._listener.may_import(name):
            self._end()
        try:
            return builtins.__import__(name, *args, **kwargs)
        finally:
            if not self._is_over:
                self._look_away()
                self._listener.after_import()
                self._watch()

    def _on_call(self, frame: "Any", *_: object) -> "Any":
        code = frame.f_code
        is_users = _is_script(frame) or code.co_filename in self._users_files
        if code.co_name != "<module>" or not is_users:
            return None
        self._frames.append(frame)
        self._watch()
        return None if self._is_over else self._on_line

    def _on_line(self, frame: "Any", event: str, _: object) -> "Any":
        if event == "return" and not _is_script(frame):
            self._frames.pop()
            self._look_away()  # the import that ran this module may go on to a library
        elif event == "return" or (event == "line" and not _is_harmless(frame)):
            self._end()
        return None


def _is_script(frame: "Any") -> bool:
    return frame.f_globals is vars(sys.modules["__main__"])


def _is_harmless(frame: "Any") -> bool:
    code = frame.f_code
    spans = (slice(start, end, 2) for start, end, line in code.co_lines() if line == frame.f_lineno)
    return all(_INSTRUCTIONS.issuperset(code.co_code[span]) for span in spans)
