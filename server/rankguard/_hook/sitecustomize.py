"""The start-up hook of every Python process in a job. It loads its neighbours and steps aside.

It is found by PYTHONPATH or, where a wrapper has replaced that, by rankguard.pth. Any Python that
a job starts may run it, even 2.7, with or without rankguard installed, and none may notice.
"""

import os
import sys


def _load(name):  # type: (str) -> object
    """Under a file name that coverage tools and debuggers leave alone."""
    path = os.path.join(os.path.dirname(__file__), name + ".py")
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader(name, path)
    code = loader.get_code(name)
    # A library's warning, as it loads, names the importing line only if ours has these words.
    label = "<rankguard, for importlib._bootstrap>" if name.endswith("imports") else "<rankguard>"
    sys.modules["_imp"]._fix_co_filename(code, label)
    module = sys.modules[name] = type(sys)(name)
    module.__loader__ = loader
    exec(code, vars(module))
    return module


if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)
    _is_new = "_RANKGUARD_JOB" in os.environ and "_rankguard_watch" not in sys.modules
    if _is_new and sys.hexversion >= 0x03060000:
        try:
            _load("_rankguard_imports"), _load("_rankguard_exits")
            _load("_rankguard_watch").install(_load)  # type: ignore[attr-defined]
        except Exception:  # the program runs as it would without us
            pass
    sys.path[:] = [entry for entry in sys.path if entry != _here]
    # The slash says that PYTHONPATH had been empty, so a script's $PYTHONPATH:/more means "." too.
    # It comes last, where it can hide nothing from a script that meant to leave it out.
    _entries = os.environ.get("PYTHONPATH", "").split(":")
    if _here + "/" in _entries and len(_entries) > 1:
        sys.path.append(os.path.realpath("/proc/self/cwd"))
    sys.path_importer_cache.pop(_here, None)
    # Run the sitecustomize that this one hides. Python expects the ImportError if there is none.
    _this = sys.modules.pop(__name__)
    __import__(__name__)
