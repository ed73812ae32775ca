"""The socket on which this rank's processes call their supervisor.

A call opens with the job's token and a purpose, which decides who takes it. The caller must also be
our own user, which the kernel vouches for.
"""

import contextlib
import hmac
import os
from collections.abc import Callable, Iterator
from typing import Any

from rankguard._wire import net, peer
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Loop

_MAX_STRANGERS = 256
_SPARE_FILES = 24
Taker = Callable[..., object]  # gets the link, the caller's pid, and the rest of its greeting


class Callers:
    def __init__(self, loop: Loop) -> None:
        self.token = os.urandom(16).hex()
        self.takers: dict[str, Taker] = {}
        self._loop = loop
        self._listener, self.address = net.listen_locally()
        self._links: list[Link] = []
        self._strangers: list[Link] = []
        loop.watch(self._listener.fileno(), self._accept)

    def drain(self) -> None:
        """Hear everything that has been said, so that an exit is judged on all the facts."""
        self._accept()
        for link in self._strangers + self._links:
            link.drain()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """New callers wait meanwhile."""
        self._loop.forget(self._listener.fileno())
        try:
            yield
        finally:
            self._loop.watch(self._listener.fileno(), self._accept)

    def close(self) -> None:
        self._loop.forget(self._listener.fileno())
        self._listener.close()
        for link in self._strangers + self._links:
            link.close()

    def _accept(self) -> None:
        self._links = [link for link in self._links if not link.closed]
        for _ in range(_MAX_STRANGERS):
            try:
                sock, _ = self._listener.accept()
            except OSError:
                return
            pid, uid = peer.credentials(sock)
            # A caller that is turned away goes on alone; one that is left waiting would hang.
            if uid != os.geteuid() or sock.fileno() > os.sysconf("SC_OPEN_MAX") - _SPARE_FILES:
                sock.close()
                continue
            self._strangers = [link for link in self._strangers if not link.closed]
            if len(self._strangers) >= _MAX_STRANGERS:
                self._strangers.pop(0).close()
            self._expect_greeting(Link(self._loop, sock, limit=1024), pid)

    def _expect_greeting(self, link: Link, pid: int) -> None:
        def greeted(message: Any) -> None:
            self._strangers.remove(link)
            match message:
                case [str(token), str(purpose), *details] if (
                    hmac.compare_digest(ascii(token), ascii(self.token)) and purpose in self.takers
                ):
                    link.limit = 1 << 20
                    self._links.append(link)
                    self.takers[purpose](link, pid, *details)
                case _:
                    link.close()

        link.on_message = greeted
        self._strangers.append(link)
        link.read()
