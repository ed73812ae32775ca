"""The hub of ranks that a launcher started. It lives in rank 0's agent."""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankguard._wire import net
from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.launch.rendezvous import Rendezvous
from rankguard_launcher.model import codes
from rankguard_launcher.model.protocol import Failed, Message, Start
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.verdict import DEADLINE, SETUP_FAILED
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sites import keys, tickets
from rankguard_launcher.system.link import json_line
from rankguard_launcher.system.runtime import Main

if TYPE_CHECKING:
    from rankguard_launcher.launch.endpoint import Listener

_FLUSH_WAIT = 0.2


class InsideHub(Hub):
    def __init__(
        self,
        runtime: Main,
        size: int,
        settings: Settings,
        command: list[str],
        meeting_place: "Rendezvous | Listener | None",
        connect: Callable[[socket.socket], object],
    ) -> None:
        """Other agents get their ticket at `meeting_place`. Our own gets a socket, by `connect`."""
        super().__init__(runtime, settings, command, Form(net.machine(), size))
        self._file = meeting_place if isinstance(meeting_place, Rendezvous) else None
        self._listener = None if isinstance(meeting_place, Rendezvous) else meeting_place
        self._connect, self._nonce = connect, os.urandom(16).hex()
        self.ticket_files += [self._file.path] if self._file else []

    async def ended(self) -> bool:
        """Returns whether the launcher is missing a rank."""
        await self.loop.until(lambda: isinstance(self.run.stage, stages.Done))
        if self._file:
            await self._file.withdrawn()
        await self.loop.until(lambda: self.links.flushed, _FLUSH_WAIT)
        attempt = self.run.attempt
        never_came = attempt.findings.has(DEADLINE) and not attempt.roster.all_joined
        return self.run.contact.lost_in_silence or never_came

    def fresh_key(self) -> bytes:
        return (
            keys.derive(self._listener.secret, self._nonce)
            if self._listener
            else super().fresh_key()
        )

    async def launch(self) -> None:
        def fail(why: str) -> None:
            self.post(Failed(SETUP_FAILED, codes.CANNOT_START, why))

        agents, hubs = socket.socketpair()
        self.links.accept(hubs)
        self._connect(agents)
        if self._file:
            self._file.publish(self.links.ticket, fail)
        if self._listener:
            self._listener.serve(self._direct)

    def all_have_joined(self) -> None:
        super().all_have_joined()
        if self._file:
            self._file.withdraw()

    def _send(self, rank: int, order: Message) -> None:
        if self._listener and isinstance(
            order, Start
        ):  # its port may be meant for PyTorch's store too
            self._listener.close()
        super()._send(rank, order)

    def _direct(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.sendall(json_line([tickets.read(self.links.ticket)[0], self._nonce]))
