"""Choosing a port that the job will bind only later, once it has loaded.

To hold it meanwhile would keep the job from it too. So it lies below the range from which the
kernel serves other programs, and other jobs of ours keep off it for as long as we hold its name.
"""

import contextlib
import os
import socket

_FIRST, _COUNT = 20_000, 9_000  # short of PyTorch's 29400 and 29500, and of Kubernetes' node ports


class Port:
    def __init__(self) -> None:
        self._claim = socket.socket(socket.AF_UNIX)
        for _ in range(100):
            self.number = _FIRST + int.from_bytes(os.urandom(4), "big") % _COUNT
            with contextlib.suppress(OSError):
                if self.is_free():
                    self._claim.bind(f"\0rankguard-port-{self.number}")
                    return

    def is_free(self) -> bool:
        with socket.socket() as sock, contextlib.suppress(OSError):
            sock.bind(("", self.number))
            return True
        return False

    def release(self) -> None:
        self._claim.close()
