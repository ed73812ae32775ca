"""The start-up hook of every Python process in a job. It loads its neighbours and steps aside.

It is found by PYTHONPATH or, where a wrapper has replaced that, by rankguard.pth. Any Python that
a job starts may run it, even 2.7, with or without rankguard installed, and none may notice.
"""

import os
import sys

if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)
    if "_RANKGUARD_JOB" in os.environ and sys.hexversion >= 0x03060000:
        try:  # noqa: SIM105
            __import__("_rankguard_watch").install()
        except Exception:  # the program runs as it would without us
            pass
    sys.path[:] = [entry for entry in sys.path if entry != _here]
    sys.path_importer_cache.pop(_here, None)
    # Run the sitecustomize that this one hides. Python expects the ImportError if there is none.
    _this = sys.modules.pop(__name__)
    __import__(__name__)
