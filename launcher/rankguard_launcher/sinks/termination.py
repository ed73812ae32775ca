"""Where a platform looks for why a job ended: a pod's termination log, torchrun's error file."""

import contextlib
import json
import os
import time

from rankguard_launcher.model import text
from rankguard_launcher.system import files

_PATH = "/dev/termination-log"
_LONGEST = 3000  # Kubernetes keeps the last 4,096 bytes, and the first cause comes first
_WRITE_WAIT = 5.0


def write(words: str) -> None:
    """After whatever the program has written there. Outside a pod there is no such file."""
    with contextlib.suppress(OSError):
        if words:
            with open(os.open(_PATH, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb") as file:
                file.write(text.prefixed(words)[:_LONGEST])


def write_error_file(path: str, code: int, words: str) -> None:
    from rankguard_launcher.system.patience import Call

    more = {"py_callstack": words, "timestamp": str(int(time.time()))}
    headline = "; ".join(words.split("\n")[:2])
    error = json.dumps({"message": {"message": headline, "extraInfo": more, "errorCode": code}})
    file = files.Destination(path, _is_error_file)
    with contextlib.suppress(OSError):
        Call(lambda: file.write(error, is_last=True)).result(_WRITE_WAIT)


def _is_error_file(contents: bytes) -> bool:
    """Of an earlier job, which torchrun would replace too."""
    return contents.startswith(b'{"message": {"message": ')
