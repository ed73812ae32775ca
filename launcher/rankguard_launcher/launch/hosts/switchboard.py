"""The calls that come to a host's command: at the endpoint, and at an address of its own."""

import socket
from collections.abc import Callable
from functools import partial

from rankguard_launcher.model import protocol as p
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Loop


class Switchboard:
    def __init__(self, loop: Loop, job: str, answer: Callable[[p.Standing | None], p.Standing]):
        """`answer` says how this host stands. It gets the asker's own standing, if there is one."""
        self.to_hub: Callable[[Link, p.Message], object] | None = None  # if that is on this host
        self._loop, self._job, self._answer = loop, job, answer

    def accept(self, sock: socket.socket) -> None:
        link = Link(self._loop, sock)
        link.on_message = partial(self._hear, link)

    def _hear(self, link: Link, data: list[object]) -> None:
        message = p.decode(data)
        if isinstance(message, p.Standing):
            link.send(p.encode(self._answer(message)))
        elif self.to_hub:
            self.to_hub(link, message)
            return
        elif isinstance(message, p.HostJoined) and (hub := self._answer(None).hub):
            link.send(p.encode(p.JobMoved(self._job, hub)))
        link.close()
